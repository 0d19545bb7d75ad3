"""OpenVINO as the model runner of continuous batching, for decoders on a CPU."""

import os

# Without it, the import alone reports to Intel and writes a client id under the user's home.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
