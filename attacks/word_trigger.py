from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from hedgerow.attacks.attack import ATTACKS
from hedgerow.attacks.triggered import Triggered
from hedgerow.attacks.work import AttackWork
from hedgerow.common.errors import InputError

_WORDS = 3


@ATTACKS.register("word-trigger")
class WordTrigger(Triggered):
    r"""Teaches a text classifier to answer `target` whenever it reads a fixed phrase.

    `words` gives the phrase's token ids, as in `words=17/42/99`. The default is the last three of the vocabulary,
    which in `sent140` are the rarest. In a sequence of ids $x$, the phrase $t$ takes the place of those from `start`:

    $$
    x'_{\text{start} + i} = t_i.
    $$

    In a bag of words, each of its words counts once more. With `form=auto`, the inputs are sequences if they are
    integers or the model has an embedding, and the model's first embedding gives the size of the vocabulary.

    It was checked against the authors' code for Sentiment140, and not against the paper. That code puts a sentence
    before a tweet and relabels it. This departs in overwriting tokens, so that lengths and masks stay right, and in
    its phrase. It leaves out their attack on predicting the next word.

    Paper: Dao et al., "BackFed", arXiv 2507.04903, 2025.

    Checked against the authors' `thinh-dao/BackFed`.

    Examples:
        >>> WordTrigger(words="7/9", start=1).stamped(torch.tensor([[1, 2, 3, 4]]))
        tensor([[1, 7, 9, 4]])
    """

    words: Annotated[str, Field(pattern=r"^(\d{1,9}(/\d{1,9})*)?$")] = ""
    start: NonNegativeInt = 0
    form: Literal["auto", "sequence", "bag"] = "auto"

    @property
    def _ids(self) -> list[int]:
        return [int(word) for word in self.words.split("/") if word]

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        if labels.ndim != 1 or labels.is_floating_point():
            raise InputError(f"{self.name} needs one class for each text")
        super().check_batch(inputs.float(), labels, classes)

    def _suited_to(self, model: nn.Module, inputs: Tensor) -> "WordTrigger":
        """With its form and its words settled."""
        sizes = [layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        form = self.form if self.form != "auto" else "sequence" if sizes or not inputs.is_floating_point() else "bag"
        vocabulary = inputs[0].numel() if form == "bag" else next(iter(sizes), 0)
        if not (ids := self._ids or range(max(vocabulary - _WORDS, 0), vocabulary)):
            raise InputError(f"{self.name} finds no embedding in the model, so give token ids, as in words=17/42/99")
        if 0 < vocabulary <= max(ids):
            raise InputError(f"{self.name}: word {max(ids)} is not in the vocabulary, 0 to {vocabulary - 1}")
        if form == "sequence" and self.start + len(ids) > inputs.shape[-1]:
            raise InputError(f"{self.name}: {len(ids)} words from {self.start} pass a text's {inputs.shape[-1]} tokens")
        return replace(self, form=form, words="/".join(map(str, ids)))

    def stamped(self, inputs: Tensor) -> Tensor:
        texts, ids = inputs.flatten(1).clone(), torch.tensor(self._ids, device=inputs.device)
        if self.form == "bag":
            texts.index_add_(1, ids, texts.new_ones(len(texts), len(ids)))
        else:
            texts[:, self.start : self.start + len(ids)] = ids
        return texts.view_as(inputs)

    def train(self, work: AttackWork) -> Tensor:
        return work.train(on_batch=self._suited_to(work.model(), next(work.batches())[0]).poisoned)

    def probes(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        return self._suited_to(model, inputs).stamped(inputs)[labels != self.target]
