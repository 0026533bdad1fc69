"""`sam3 retry`"""


def retry() -> None:
    """Forget the builds and loads that failed here, so that the next start tries them again."""
    from sam3_triton.provision.ladder import forget_all

    failures = forget_all()
    for failure in failures:
        print(f"Forgot: {str(failure).splitlines()[0]}")
    print("The next start tries again." if failures else "No failure was remembered.")
