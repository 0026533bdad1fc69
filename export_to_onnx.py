"""Export SAM 3's stages to ONNX. This is `sam3 export`, with the same options.

python export_to_onnx.py --checkpoint demo --output-dir exported
"""

import sys

from sam3_triton.cli.main import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
