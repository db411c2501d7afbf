"""The one form of a log line, for every process that Paceline starts. A program that imports it keeps its own."""

import logging
import os
import sys


def start_logging(level: int | str, prefix: str = "") -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {prefix}%(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("paceline").setLevel(level)
    if not sys.stderr.isatty():  # Ray would put colour codes around what it passes on from the workers
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")


def current_level() -> int:
    return logging.getLogger("paceline").getEffectiveLevel()
