"""A decoder's scaling curve."""

from collections.abc import Sequence
from dataclasses import replace

from opweave.core.decoder import Decoder, Training
from opweave.core.errors import OpweaveError
from opweave.predict.curve import Curve, points_at
from opweave.predict.decoder.graph import source_of
from opweave.predict.decoder.model import DecoderModel
from opweave.predict.decoder.splits import HEADROOM
from opweave.predict.point import Job
from opweave.predict.site import Site


def predict_decoder_curve(decoder: Decoder, training: Training, site: Site, job: Job, counts: Sequence[int]) -> Curve:
    """The baseline is one GPU, as if it had room for the model."""
    notes, unit = [], training.tensor_parallel * job.replicas
    most = decoder.blocks * unit if job.strategy == "pipeline" else counts[-1]
    usable = [count for count in counts if count % unit == 0 and count <= most]
    if not usable and counts[-1] > most:
        raise OpweaveError(f"It has {decoder.blocks} blocks, and each stage needs one. Use at most {most} workers.")
    if not usable:
        raise OpweaveError(f"--workers counts the ranks of all tensor-parallel groups, so give multiples of {unit}.")
    if len(usable) < len(counts):
        notes.append("Counts that do not divide into the groups, or have more stages than blocks, are left out.")
    points = points_at(usable, lambda count: DecoderModel(decoder, training, job, site, count).predict())
    one = DecoderModel(decoder, replace(training, tensor_parallel=1), replace(job, replicas=1), site, 1).predict()
    room_bytes = (1 - HEADROOM) * min(device.memory_bytes for device in site.cluster.devices)
    if tight := [str(point.workers) for point in points if point.fits and point.peak_bytes > room_bytes]:
        notes.append(f"On {tight[0]} workers, under {HEADROOM:.0%} of a GPU's memory is left for the framework.")
    return Curve(source_of(decoder), training.batch_size, job, points, one, one.steps_per_s, notes, training)
