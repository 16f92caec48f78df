"""TensorFlow's graphs and traces. Protobuf is imported only once a file needs it, and TensorFlow never."""

from opweave.formats.tensorflow.detect import is_tensorflow_proto
from opweave.formats.tensorflow.protos import read_tensorflow_proto
from opweave.formats.tensorflow.timeline import is_tensorflow_timeline, read_tensorflow_timeline

__all__ = ["is_tensorflow_proto", "is_tensorflow_timeline", "read_tensorflow_proto", "read_tensorflow_timeline"]
