# See docs/annotating.md.
metadata:
  name: sam3-detector
  namespace: cvat
  annotations:
    name: SAM 3
    type: detector
    # Your labels. A type is mask, polygon or rectangle, and the phrase is the name if left out.
    spec: |
      [
        {"id": 0, "name": "circle", "type": "mask"},
        {"id": 1, "name": "washer", "type": "mask", "phrase": "ring"}
      ]

spec:
  description: Every object that matches a label's phrase
  runtime: python:3.11
  handler: main:detector
  eventTimeout: 120s
  env:
    - name: SAM3_URL
      value: http://sam3:8000
  build:
    image: sam3-triton-detector
    baseImage: python:3.11-slim
    directives:
      preCopy:
        - kind: RUN
          value: pip install --no-cache-dir httpx pycocotools pyyaml
  triggers:
    http:
      kind: http
      numWorkers: 2
      workerAvailabilityTimeoutMilliseconds: 10000
      attributes:
        maxRequestBodySize: 90000000 # the server's 64 MB, in base64
        # Nuclio would publish it on every address, with no key. CVAT calls through the dashboard.
        disablePortPublishing: true
  platform:
    attributes:
      mountMode: volume
      restartPolicy:
        name: unless-stopped
