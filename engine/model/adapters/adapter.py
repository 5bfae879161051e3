"""An opened adapter, as plain data that the router sends to workers. Importing this does not load torch."""

from msgspec import Struct


class Adapter(Struct, frozen=True):
    digest: str  # of its tensors and scales. Requests, block keys and stored jobs know an adapter by this alone
    source: str  # as the user wrote it
    revision: str | None  # the hub commit; None for a folder
    folder: str | None  # absolute, as workers have another working directory; None for one on the hub
    scales: dict[str, float]  # for each module that it changes, by the module's name in its file
