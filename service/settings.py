"""The server's settings. Each is a `BN_*` variable and a flag of `bnserve serve`."""

from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

MIB = 1 << 20


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="BN_", env_ignore_empty=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=1, le=65535)
    """The port to listen on."""
    store: str = Field(default="data/batchnorm.db", repr=False)
    """A SQLite file, or a postgresql:// URL."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    workers: int = Field(default=1, ge=1, le=256)
    """The number of server processes."""
    fused_kernels: bool = True
    """With false, the CPU runs the same torch code as a GPU."""
    preload: bool = False
    """Load torch and PyArrow at the start, so that the first request to need one does not wait for it."""
    http_protocol: Literal["auto", "builtin", "uvicorn"] = "auto"
    """Whose HTTP code serves. auto takes the faster, built-in one on a uvicorn that it was tested with."""

    api_keys: SecretStr = SecretStr("")
    """KEY:SCOPE [prefix=START] [label=WORD] entries, separated by commas. With none, every route is open."""
    api_keys_file: Path | None = None
    """A file of more such entries, one a line."""
    metrics_key_file: Path | None = None
    """A file with one more key, of the scope read, for Prometheus. It is made if absent, and turns no keys on."""
    allow_no_keys: bool = False
    """Serve without keys even a store that has been served with them."""
    allowed_origins: str = ""
    """Other origins whose pages may call the service, separated by commas."""

    max_binary_bytes: PositiveInt = 256 * MIB
    """The largest binary body, after decompression."""
    max_text_bytes: PositiveInt = 64 * MIB
    """The largest JSON or CSV body, after decompression."""
    max_inflight_bytes: PositiveInt = 2048 * MIB
    """The received, decoded and answer bytes that one process may hold."""
    upload_timeout: PositiveFloat = 30
    """The seconds of silence after which a request is given up."""
    shutdown_timeout: PositiveInt = 30
    """The seconds that requests in flight get after SIGTERM."""
    drain_seconds: int = Field(default=1, ge=0)
    """For so long after SIGTERM it still takes requests, and tells their senders to reconnect."""
    max_layers: PositiveInt = 10_000
    """The most layers in the store."""
    max_channels: PositiveInt = 1 << 23
    """The most channels of all layers together."""
    max_snapshots: PositiveInt = 1_000
    """The most snapshots of one layer."""

    retain_versions: PositiveInt = 100
    """Keep at least this many versions of a layer."""
    retain_seconds: NonNegativeFloat = 60
    """Also keep every version younger than this."""
    retain_bytes: PositiveInt = 64 * MIB
    """The most that one layer's versions may take; it overrides the other two."""
    idempotency_seconds: PositiveFloat = 3600
    """How long an Idempotency-Key is remembered."""

    metrics_max_layers: PositiveInt = 500
    """The most layers with series of their own."""
    metrics_max_channel_series: int = Field(default=5_000, ge=0)
    """The most series with a channel or source label."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """With debug, every request is logged."""
    worker_directory: Path | None = Field(default=None, exclude=True)
    """Where the workers of one server share their counters. The server sets it for them."""

    @property
    def origins(self) -> list[str]:
        return [origin.strip().rstrip("/").lower() for origin in self.allowed_origins.split(",") if origin.strip()]
