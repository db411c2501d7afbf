"""Measure latency, throughput or a running server, and print JSON."""

import argparse

from paceline.bench import offline, serve

_OFFLINE = {"latency": ("Time one request, or a small batch.", 1), "throughput": ("Time many requests at once.", 256)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, metavar="KIND")
    for name, (text, num_requests) in _OFFLINE.items():
        kind = kinds.add_parser(name, help=text, description=text, allow_abbrev=False)
        offline.add_arguments(kind, num_requests)
        kind.set_defaults(measure=offline.run)
    kind = kinds.add_parser("serve", help=serve.__doc__, description=serve.__doc__, allow_abbrev=False)
    serve.add_arguments(kind)
    kind.set_defaults(measure=serve.run)


def run(arguments: argparse.Namespace) -> None:
    arguments.measure(arguments)
