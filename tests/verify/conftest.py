from support.comparisons import _answers, _no_failure_is_kept_from_another_test, quick, said, verify  # noqa: F401
