# See docs/annotating.md.
metadata:
  name: sam3-interactor
  namespace: cvat
  annotations:
    name: SAM 3 clicks
    type: interactor
    version: "2"
    spec: ""
    min_pos_points: "0"
    min_neg_points: "0"
    startswith_box_optional: "true"
    help_message: Click the object or draw its box. Right-click what is not part of it.

spec:
  description: The object that clicks or a box point at
  runtime: python:3.11
  handler: main:interactor
  eventTimeout: 120s
  env:
    - name: SAM3_URL
      value: http://sam3:8000
  build:
    image: sam3-triton-interactor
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
