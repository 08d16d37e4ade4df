"""Give a bundle its reference statistics, or calibrate or measure the distribution check."""

import argparse
from pathlib import Path

from distribution_check.calibration import calibrate_tolerances
from distribution_check.error_rates import print_error_rates
from distribution_check.reference import store_reference


def main() -> None:
    parser = argparse.ArgumentParser("tools/distribution", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    fit = commands.add_parser("fit", help="store the statistics of a bundle's training images")
    fit.add_argument("bundle", type=Path)
    fit.add_argument("data", type=Path, help="the data set that the bundle was trained on")
    for name, summary in (
        ("calibrate", "print the tolerances, from the even-numbered files"),
        ("measure", "print both error rates, on the odd-numbered files"),
    ):
        command = commands.add_parser(name, help=summary)
        command.add_argument("data", type=Path, help="the directory of the public data sets")
    arguments = parser.parse_args()
    if arguments.command == "fit":
        image_count = store_reference(arguments.bundle, arguments.data)
        print(f"Stored the statistics of {image_count} images in {arguments.bundle}")
    elif arguments.command == "calibrate":
        for name, tolerance in calibrate_tolerances(arguments.data).items():
            print(f'"{name}": {tolerance:.2g},')
    else:
        print_error_rates(arguments.data)


if __name__ == "__main__":
    main()
