"""Written by sam3-triton. Nothing loads until the first stream."""


class TritonPythonModel:
    def initialize(self, arguments):
        self._arguments, self._tracker = arguments, None

    def execute(self, requests):
        from sam3_triton.server.models.tracker import TrackerModel

        self._tracker = self._tracker or TrackerModel(self._arguments)
        self._tracker.execute(requests)

    def finalize(self):
        if self._tracker:
            self._tracker.finalize()
