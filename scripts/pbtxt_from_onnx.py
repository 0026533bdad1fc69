"""Derive a Triton config.pbtxt from an ONNX file.

python scripts/pbtxt_from_onnx.py exported/decoder.onnx --output decoder/config.pbtxt
"""

import argparse
import sys
from pathlib import Path

from sam3_triton.artifacts.configs import onnx_config, to_text
from sam3_triton.errors import Sam3Error
from sam3_triton.outputs import check_output, write_text


def main() -> None:
    parser = argparse.ArgumentParser(description="Derive a Triton config.pbtxt from an ONNX file.")
    parser.add_argument("model", type=Path, help="the ONNX file")
    parser.add_argument("-o", "--output", type=Path, help="default: standard output")
    parser.add_argument("--name", help="the model's name; default: the file's")
    parser.add_argument("--backend", choices=["tensorrt", "onnxruntime"], default="tensorrt")
    parser.add_argument(
        "--max-batch-size", type=int, help="0 turns batching off; default: on where it can work"
    )
    given = parser.parse_args()
    try:
        text = to_text(onnx_config(given.model, given.name, given.backend, given.max_batch_size))
        if given.output is None:
            sys.stdout.write(text)
        else:
            output = given.output / "config.pbtxt" if given.output.is_dir() else given.output
            check_output(output, [given.model])
            write_text(output, text)
    except (Sam3Error, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
