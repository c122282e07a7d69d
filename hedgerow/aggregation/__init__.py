"""One round's updates, and the step that they give."""
