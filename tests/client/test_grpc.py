"""Our framing of inference messages, against protobuf's own."""

from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from sam3_triton.client import grpc

sizes = st.sampled_from([0, 1, 127, 128, 16383, 16384, 2**21])
contents = st.lists(
    st.builds(lambda size, byte: bytes([byte]) * size, sizes, st.integers(0, 255)), max_size=3
)


@given(contents, st.text(max_size=200))
def test_both_directions(tensors, request_id):
    head = service_pb2.ModelInferRequest(model_name="pipeline", id=request_id)
    sent = service_pb2.ModelInferRequest.FromString(grpc.write_request(head, tensors))
    assert (sent.id, list(sent.raw_input_contents)) == (request_id, tensors)

    reply = service_pb2.ModelInferResponse(id=request_id, raw_output_contents=tensors)
    reply.outputs.add(name="scores", shape=(1, 300))
    for unknown in (b"", b"\x78\x96\x01", b"\x7d1234"):  # a later Triton's number, or its float
        read, views = grpc.read_reply(unknown + reply.SerializeToString())
        assert (read.id, read.outputs, views) == (request_id, reply.outputs, tensors)
