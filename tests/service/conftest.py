import pytest

# What only the built-in protocol does; docs/reference/settings-and-metrics.md lists it for operators.
BUILTIN_ONLY = {
    "test_pipelined_requests_of_any_size_are_answered_in_order": "uvicorn needs a Host header",
    "test_expect_continue_is_invited_only_if_the_body_is_wanted": "uvicorn keeps the connection after the refusal",
    "test_what_is_not_http_is_refused[endless head]": "uvicorn answers 400, not 431",
    "test_endless_trailers_are_refused": "uvicorn answers 400, not 431",
    "test_a_refusal_reaches_a_client_that_sends_all_before_it_reads": "uvicorn resets the connection",
    "test_a_client_that_closes_its_side_still_gets_its_answer": "uvicorn takes that for a client that left",
}


@pytest.fixture(autouse=True)
def _skip_what_uvicorn_does_otherwise(request):
    if request.config.getoption("--http-protocol") == "uvicorn" and request.node.name in BUILTIN_ONLY:
        pytest.skip(BUILTIN_ONLY[request.node.name])
