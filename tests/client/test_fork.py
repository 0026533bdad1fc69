"""A client that has been used goes on in forked workers, each with connections of its own."""

import subprocess
import sys

import pytest

FORKING = """
import asyncio, os, signal, sys
from sam3_triton import AsyncClient, Client, demo

url, kind, whose = sys.argv[1:]
make = AsyncClient if kind == "async" else Client

def ask(phrase):
    found = client.segment(demo.SAMPLE, phrase, use_cache=False)
    return (asyncio.run(found) if kind == "async" else found).rles

client, children = make(url), []
wanted = {phrase: ask(phrase) for phrase in ("ring", "circle", "triangle")}
for phrase in wanted:
    if child := os.fork():
        children.append(child)
        continue
    signal.alarm(60)
    client = client if whose == "inherited" else make(url)
    sys.exit(any(ask(phrase) != wanted[phrase] for _ in range(3)))
assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
assert ask("ring") == wanted["ring"] != wanted["circle"]
"""


@pytest.mark.parametrize(
    ("port", "kind", "whose"),
    [
        ("grpc", "async", "inherited"),
        ("grpc", "async", "new"),
        ("grpc", "sync", "inherited"),
        ("http", "sync", "inherited"),
    ],
)
def test_each_worker_gets_its_own_answers(server, port, kind, whose):
    command = [sys.executable, "-c", FORKING, getattr(server, port), kind, whose]
    subprocess.run(command, check=True, timeout=120)
