"""Tables: reading them as people keep them, and the schema that turns their cells into a model's inputs.

A client without a table never loads pandas, so the modules that need it are imported where they are used.
"""
