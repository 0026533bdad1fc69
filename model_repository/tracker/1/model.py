"""Written by sam3-triton. Nothing loads until the first stream, so images do not pay for it."""


class TritonPythonModel:
    def initialize(self, arguments):
        self._arguments, self._tracker = arguments, None

    def execute(self, requests):
        from sam3_triton.server.models.tracker import Tracker

        self._tracker = self._tracker or Tracker(self._arguments)
        self._tracker.execute(requests)

    def finalize(self):
        if self._tracker:
            self._tracker.finalize()
