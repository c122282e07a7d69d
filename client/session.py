"""A networked client's model and data, for one set of the server's settings."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hedgerow.algorithms import make_algorithm
from hedgerow.algorithms.stages import make_stages
from hedgerow.attacks.attack import seed_attack
from hedgerow.client.client import Client
from hedgerow.client.data import test_shard, training_shard
from hedgerow.client.owner import Owner
from hedgerow.client.site import Site, covering
from hedgerow.client.turn import Task
from hedgerow.common import protocol
from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.tensors import unpack, vector_of
from hedgerow.experiment.shares import dataset_of
from hedgerow.experiment.trusted_rows import ClientSettings
from hedgerow.models.building import REFERENCE_MODEL, build
from hedgerow.models.state import ModelState, Values
from hedgerow.tasks import Samples
from hedgerow.training.metrics import metrics_of
from hedgerow.training.precision import warn_if_emulated


class Session:
    def __init__(self, owner: Owner, source: str) -> None:
        self.owner, self.source = owner, source
        settings = self.settings = ClientSettings.of(json.loads(source))
        if settings.model not in (REFERENCE_MODEL, owner.own_model):
            raise InputError(f"the server asks for model {excerpt(settings.model)!r}, which this client does not offer")
        for name, kind in settings.own_functions.items():
            if name not in owner.own_functions:
                raise InputError(
                    f"the server asks for {kind} {excerpt(name)!r}, which this client does not offer with --{kind}"
                )
        if owner.client >= settings.clients:
            raise InputError(f"client {owner.client} is not among this run's {settings.clients} clients")
        self.algorithm, self.dataset = make_algorithm(settings.algorithm), dataset_of(settings)
        if self.dataset.is_private:
            if not owner.own_dataset:
                raise InputError("the server trains on a data set of its own; give this client its copy with --dataset")
            self.dataset = dataset_of(settings, owner.own_dataset)
        self.file = owner.data_file and owner.data_file.reader_for(self.dataset)
        self.dataset.check_file(self.file)
        warn_if_emulated(settings.precision, owner.device)
        self.state = ModelState(build(settings.model, self.dataset, settings.seed), self.dataset, owner.device)
        self.stages = make_stages(settings, self.algorithm, self.state.layout, owner.device)
        trained = self.state.layout.trained * self.stages.compresses
        self.built = self.state.initial_values().weights[:trained].to("cpu", copy=True)
        """Under compression, the trained values as they were built, which spare it the first download."""
        self.metrics = metrics_of(settings.metrics, self.dataset)
        self._round = 0
        seed_attack(owner.attack, settings.seed)
        self._take_samples()
        self.client(attacking=owner.attack is not None)

    def _take_samples(self) -> None:
        owner, settings = self.owner, self.settings
        if self.file:
            samples = self.file.fitted_to(self.dataset)[0]
        else:
            samples = training_shard(
                self.dataset, settings, owner.client, owner.user, settings.withheld, settings.every_class
            )
        self.samples, self.site = samples.to(owner.device), None
        if self.file and self.file.held_out is not None:
            # A batch of a table's rows is small however many it has. One of pictures is not.
            self.settings = settings if self.file.may_hold else covering(settings, len(samples.labels))
            self.site = Site(settings, self.state, self.dataset, self.samples, self.file.held_out)
        self._clients: dict[bool, Client] = {}
        vars(self).pop("test_samples", None)

    def refresh(self, round_number: int) -> None:
        """Take in the samples that have come or gone, once in a round."""
        if self.file and round_number != self._round and self.file.refresh(self.dataset):
            self._take_samples()
        self._round = round_number

    def client(self, *, attacking: bool) -> Client:
        if attacking not in self._clients:
            kind = self.owner.attack.mixed_into(Client) if attacking and self.owner.attack else Client
            rows, model = {self.owner.client: np.arange(len(self.samples.labels))}, self.state.with_statistics({})
            self._clients[attacking] = kind(self.settings, self.dataset, model, self.samples, rows)
        return self._clients[attacking]

    @cached_property
    def test_samples(self) -> Samples:
        if self.file:
            return self.file.fitted_to(self.dataset)[1].to(self.owner.device)
        return test_shard(self.dataset, self.settings, self.owner.client, self.owner.user).to(self.owner.device)

    def hold_constants(self, wanted: str, received: bytes) -> None:
        """Make sure that the constants have this digest, by taking those that the server has sent if need be."""
        if wanted != self.state.constants_digest and received:
            try:
                self.state.adopt_constants(unpack(received, self.owner.device))
            except ValueError as error:
                raise InputError(f"{protocol.LACKS_CONSTANTS}, and those that were sent do not fit: {error}") from None
            self._clients.clear()
        if wanted != self.state.constants_digest:
            raise InputError(protocol.LACKS_CONSTANTS)

    def values(self, arrays: Mapping[str, np.ndarray], config: Mapping[str, Any]) -> Values:
        slots = self.state.layout.on_the_wire.slots
        statistics = unpack(config[protocol.STATISTICS], self.owner.device) if protocol.STATISTICS in config else {}
        shapes = {key: array.shape for key, array in arrays.items()}
        if shapes != {slot.key: slot.shape for slot in slots} or self.state.misfit(statistics):
            raise InputError("the server's weights do not fit this client's model")
        flat = np.concatenate([arrays[slot.key].ravel() for slot in slots], dtype=np.float32)
        return Values(torch.from_numpy(flat).to(self.owner.device), statistics)

    def task(self, values: Values, config: Mapping[str, Any]) -> Task:
        kept, trained = self.stages.memory_size, self.state.layout.trained
        memory = self._vector(config, protocol.MEMORY, kept)[None] if kept else None
        broadcast = self._vector(config, protocol.BROADCAST, trained) if self.algorithm.broadcasts else None
        return Task(int(config[protocol.ROUND]), float(config[protocol.LEARNING_RATE]), values, memory, broadcast)

    def _vector(self, config: Mapping[str, Any], key: str, length: int) -> Tensor:
        if key not in config:
            return torch.zeros(length, device=self.owner.device)
        if (vector := vector_of(config[key], length, self.owner.device)) is None:
            raise InputError(f"the server's {key} does not fit this client's model")
        return vector
