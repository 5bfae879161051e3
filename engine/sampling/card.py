"""Picks tokens on a GPU, and never waits for it.

Each sequence has a seat, with its settings on the host and its tokens' counts on the device, which each pick brings up
to date. So a penalty needs the history only when a sequence is seated, and never the token that is still being picked.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..backends.cuda import device
from ..backends.cuda.seats import Seats
from ..request import Sampling
from ..step import SampleRequest
from . import kernels, picking
from .kernels import IN_OUTPUT, IN_PROMPT, NONE, Setting
from .picking import Requests
from .rules import RowRules


class CardPicker:
    """A `Picker` for up to `max_rows` at once. It takes its lasting memory, and loads its kernels, when it is made."""

    def __init__(self, vocab_size: int, max_rows: int) -> None:
        self._vocab_size = vocab_size
        self._seats = Seats(range(max_rows))
        self._settings = np.zeros((max_rows, len(Setting)))
        self._counts = torch.zeros(max_rows, vocab_size, dtype=torch.int32, device=device.DEVICE)
        self._no_masks = torch.zeros(1, dtype=torch.uint8, device=device.DEVICE)
        self._load_kernels()

    def pick(self, logits: Tensor, requests: Requests, rules: Mapping[int, RowRules]) -> Tensor:
        settings = self._settings_of(requests)
        masks = {row: each.allowed for row, each in rules.items() if each.allowed is not None}
        for index, row in enumerate(masks):
            settings[row, Setting.MASK] = index
        uploaded = device.upload(settings)
        if masks or (settings[:, Setting.COUNTS] != NONE).any():
            uploaded_masks = device.upload(np.stack(list(masks.values()))) if masks else self._no_masks
            kernels.edit(logits, uploaded, self._counts, uploaded_masks)
        self._add_biases(logits, rules)
        return kernels.pick(logits, uploaded, self._counts)

    def _load_kernels(self) -> None:
        """Or else the first request with a penalty would wait for the compiler."""
        logits = torch.zeros(1, self._vocab_size, device=device.DEVICE)
        settings = device.upload(np.array([self._lasting_settings(Sampling(), seat=0)]))
        kernels.edit(logits, settings, self._counts, self._no_masks)
        kernels.pick(logits, settings, self._counts)

    def _settings_of(self, requests: Requests) -> kernels.Settings:
        samples = [request for _, request in requests]
        sequence_ids = [sequence_id for sequence_id, _ in requests]
        seats, new_rows = self._seats.assign(sequence_ids, [request.continues for request in samples])
        if new_rows:
            self._seat({seats[row]: samples[row] for row in new_rows})
        settings = self._settings.take(seats, axis=0)
        (random_rows,) = settings[:, Setting.TEMPERATURE].nonzero()
        settings[random_rows, Setting.UNIFORM] = picking.uniforms([samples[row] for row in random_rows.tolist()])
        return settings

    def _seat(self, requests: dict[int, SampleRequest]) -> None:
        for seat, request in requests.items():
            self._settings[seat] = self._lasting_settings(request.sampling, seat)
        if penalized := {seat: request for seat, request in requests.items() if request.sampling.has_penalty}:
            self._count_histories(penalized)

    def _lasting_settings(self, sampling: Sampling, seat: int) -> list[float]:
        settings = {
            Setting.TEMPERATURE: picking.temperature_of(sampling),
            Setting.TOP_K: picking.top_k_of(sampling, self._vocab_size),
            Setting.TOP_P: sampling.top_p,
            Setting.MIN_P: sampling.min_p,
            Setting.REPETITION: picking.repetition_penalty_of(sampling),
            Setting.PRESENCE: sampling.presence_penalty,
            Setting.FREQUENCY: sampling.frequency_penalty,
            Setting.COUNTS: seat if sampling.has_penalty else NONE,
            Setting.MASK: NONE,
            Setting.UNIFORM: 0.0,
        }
        return [settings[setting] for setting in Setting]

    def _count_histories(self, requests: dict[int, SampleRequest]) -> None:
        """Begin these seats' counts again."""
        in_prompts, in_outputs = [], []
        for seat, request in requests.items():
            assert not request.awaits_token, "a sequence keeps its seat from one step to the next"
            first_place = seat * self._vocab_size
            in_outputs.append(first_place + np.array(request.known_output, np.int64))
            if request.sampling.repetition_penalty != 1:
                in_prompts.append(first_place + np.array(request.history, np.int64))
        self._counts.index_fill_(0, device.upload(np.array(list(requests))), 0)
        counts = self._counts.view(-1)
        if in_prompts:
            counts.index_fill_(0, device.upload(np.concatenate(in_prompts)), IN_PROMPT)
        places = np.concatenate(in_outputs)
        if len(places):
            counts.index_add_(0, device.upload(places), counts.new_full(places.shape, IN_OUTPUT))

    def _add_biases(self, logits: Tensor, rules: Mapping[int, RowRules]) -> None:
        places = [row * self._vocab_size + each.biases.token_ids for row, each in rules.items()]
        if any(map(len, places)):
            values = np.concatenate([each.biases.values for each in rules.values()])
            logits.view(-1).index_add_(0, device.upload(np.concatenate(places)), device.upload(values))
