"""Every metric. No label takes a tenant's text, so the number of series is bounded."""

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram, Info

from dra_plugin import __version__

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 45)

Info("gpu_dra_build", "The plugin's version.").info({"version": __version__})
PREPARE_SECONDS = Histogram(
    "gpu_dra_prepare_duration_seconds", "Time to prepare one claim.", ["kind", "result"], buckets=_BUCKETS
)
UNPREPARE_SECONDS = Histogram(
    "gpu_dra_unprepare_duration_seconds", "Time to release one claim.", ["kind", "result"], buckets=_BUCKETS
)
REFUSALS = Counter("gpu_dra_refusals_total", "Prepares and releases that failed.", ["reason"])
VERDICT_SECONDS = Histogram(
    "gpu_dra_verdict_duration_seconds",
    "Time from seeing an allocation to its verdict.",
    ["verdict"],
    buckets=_BUCKETS,
)
MPS_DAEMONS = Gauge("gpu_dra_mps_daemons", "MPS daemons that prepared claims use.")
MPS_RESTARTS = Counter("gpu_dra_mps_daemon_restarts_total", "Times that an MPS daemon was found restarted.")
CARDS = Gauge("gpu_dra_cards", "Cards on the PCI bus.", ["state"])
HOLDINGS = Gauge("gpu_dra_holdings", "Devices that prepared claims hold.", ["kind"])
OFFERS = Gauge("gpu_dra_offers", "Offers in the published slices.", ["state"])
FEATURE_GATE = Gauge("gpu_dra_feature_gate_enabled", "Whether the API server has the gate on.", ["gate"])
SLICE_WRITES = Counter("gpu_dra_slice_writes_total", "ResourceSlices created, updated or deleted.")
PUBLISH_ERRORS = Counter("gpu_dra_publish_errors_total", "Failed attempts to bring the slices up to date.")
WATCH_ERRORS = Counter("gpu_dra_watch_errors_total", "Watches of the API server that broke.", ["resource"])
FAULTS = Counter("gpu_dra_faults_total", "Faults that took a card or partition out of service.", ["cause"])
HARMLESS_XIDS = Counter("gpu_dra_harmless_xids_total", "Xids that left the card in service.")
