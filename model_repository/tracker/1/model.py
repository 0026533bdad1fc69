"""Written by sam3-triton. Nothing loads until the first stream."""


class TritonPythonModel:
    def initialize(self, arguments):
        self._arguments, self._model = arguments, None

    def execute(self, requests):
        if self._model is None:
            from sam3_triton.server.models import tracker

            model = tracker.TritonPythonModel()
            model.initialize(self._arguments)
            self._model = model
        return self._model.execute(requests)

    def finalize(self):
        if self._model:
            self._model.finalize()
