"""Answer a file of requests. Run again, it resumes where it stopped."""

import argparse
import logging
from pathlib import Path

from paceline.batch.input_file import InputFile
from paceline.batch.output_file import open_output
from paceline.commands.flags import add_flags, given
from paceline.config import EngineConfig

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face model id, or a folder")
    parser.add_argument("--input", type=Path, required=True, metavar="FILE", help="the requests, as JSON Lines")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a line for each request")
    add_flags(parser, EngineConfig, "engine", skip=("model",))


def run(arguments: argparse.Namespace) -> None:
    config = EngineConfig.parse(given(arguments, EngineConfig))
    source = InputFile(arguments.input)
    with open_output(arguments.output, source, config) as output:
        if output.num_rows:
            logger.info("%d of %d rows were answered by an earlier run", output.num_rows, source.num_rows)
        if output.num_rows < source.num_rows:
            from paceline.batch.job import run_job

            run_job(config, source, output)
    level = logging.WARNING if output.num_errors or not output.num_rows else logging.INFO
    logger.log(level, "%s has %d rows, of which %d are errors", arguments.output, output.num_rows, output.num_errors)
