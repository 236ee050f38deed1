"""What a backtest says of the faults that the publishers of two real feeds have documented.

DATA is a folder with a checkout of each of these GitHub repositories:

- udacity/deep-learning-v2-pytorch, for UCI's Bike Sharing. It is Capital Bikeshare's log, as published with Fanaee-T
  and Gama, "Event labeling combining ensemble detectors and background knowledge", 2013. Its README dates the fault.
- hyenaproject/NgoroWeather, for the Ngorongoro Crater Weather Data of Bailey, Naman, Oltumo, Courtiol, Davidian and
  Höner. They log their stations' faults in data/raw/station_activity.csv.

Times are the feeds' own, and are read as UTC so that a step is a day of the publisher's notes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from bn_cli.tables.backtest import INCIDENT_STATUS

_NEVER = datetime.max.replace(tzinfo=UTC)
_READINGS = {
    "°C Air Temperature": "temperature",
    "RH Relative Humidity": "humidity",
    "kPa Atmospheric Pressure": "pressure",
    "mm Precipitation": "rain",
    "mm/h Max Precip Rate": "rain_rate",
    "% Battery Percent": "battery",
    "mV Battery Voltage": "voltage",
    "kPa Reference Pressure": "logger_pressure",
    "°C Logger Temperature": "logger_temperature",
}


class Fault(NamedTuple):
    title: str
    first_day: str
    last_day: str | None  # None if it was never mended
    key: str | None = None

    @property
    def start(self) -> datetime:
        return datetime.fromisoformat(self.first_day).replace(tzinfo=UTC)

    @property
    def end(self) -> datetime:
        return datetime.fromisoformat(self.last_day).replace(tzinfo=UTC) + timedelta(1) if self.last_day else _NEVER


class Feed(NamedTuple):
    title: str
    file: Callable[[Path, Path], Path]  # given DATA and a folder to write in
    options: str  # chosen before any result was seen
    faults: tuple[Fault, ...]


def _rentals(data: Path, _: Path) -> Path:
    return data / "deep-learning-v2-pytorch/project-bikesharing/Bike-Sharing-Dataset/hour.csv"


def _readings(sheet: pd.DataFrame) -> pd.DataFrame:
    """A sensor that was moved to another port has its columns twice, and one that was unplugged has none."""
    names, rows = sheet.iloc[2].str.strip().map(_READINGS), sheet.iloc[3:]
    found = {
        name: rows.loc[:, names == name].astype(float).bfill(axis=1).iloc[:, 0] for name in names.dropna().unique()
    }
    return pd.DataFrame({"time": pd.to_datetime(rows[0]), **found})


def _stations(data: Path, folder: Path) -> Path:
    """Join the loggers' downloads, which overlap, from the first month in which all four stations ran."""
    parts: list[pd.DataFrame] = []
    for path in sorted((data / "NgoroWeather/data/raw").glob("weather_*/*.xlsx")):
        with pd.ExcelFile(path) as book:
            sheets = pd.read_excel(book, [name for name in book.sheet_names if "Processed" in name], header=None)
        station = path.parent.name.removeprefix("weather_")
        parts += [_readings(sheet).assign(station=station) for sheet in sheets.values()]
    if not parts:
        sys.exit(f"{data} has no checkout of NgoroWeather.")
    table = pd.concat(parts).groupby(["time", "station"], as_index=False).first()
    table[table.time >= "2022-04-01"].to_csv(folder / "stations.csv", index=False)
    return folder / "stations.csv"


FEEDS = (
    Feed(
        "bike rentals, by day",
        _rentals,
        # A year shows every season. The row number and the calendar are left out, as the guide says of ids and clocks.
        "--time dteday --step 1d --learning 365d --exclude instant,season,yr,mnth,hr,holiday,weekday,workingday",
        (Fault("hurricane Sandy", "2012-10-30", "2012-10-30"),),
    ),
)
UNSEEN = (  # no number was set on these
    Feed(
        "weather stations, by day",
        _stations,
        "--time time --step 1d --learning 275d --by station",  # it learns 2022, which ends before the first fault
        (
            Fault("rain gauge broken by animals", "2023-01-23", "2024-11-21", "JackalHill"),
            Fault("temperature gauge fails after heavy rain", "2024-03-21", "2024-04-07", "JackalHill"),
            Fault("temperature gauge out again", "2024-07-16", "2025-01-11", "JackalHill"),
            Fault("rain gauge damaged, and away for repair", "2025-01-11", "2025-01-13", "Ngoitokitok"),
            Fault("rain gauge broken by animals", "2025-03-19", "2025-09-25", "Ngoitokitok"),
            Fault("temperature reads NA", "2025-08-17", "2025-09-23", "JackalHill"),
            Fault("rain gauge's cable cut, and temperature gauge's pulled out", "2025-10-08", None, "JackalHill"),
        ),
    ),
)


class Incident(NamedTuple):
    start: datetime
    end: datetime
    opened_at: datetime
    ended_by: str | None
    key: str | None
    reasons: list[str]
    summary: str

    def overlaps(self, fault: Fault) -> bool:
        return self.key in (None, fault.key) and self.start < fault.end and fault.start < self.end

    def described(self, remark: str = "") -> str:
        end = "the end" if self.end == _NEVER else f"{self.end:%F} ({self.ended_by})"
        return f"- {self.start:%F} to {end}, {', '.join(self.reasons)}{remark}\n  {self.summary}"


def backtest(file: Path, options: str) -> tuple[int, list[Incident]]:
    """Return how many steps the command judged, and its incidents in their order."""
    command = [sys.executable, "-m", "bn_cli", "backtest", str(file), *options.split(), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode not in (0, INCIDENT_STATUS):
        sys.exit(f"The backtest of {file} failed.")
    result = json.loads(done.stdout)
    incidents = [
        Incident(
            datetime.fromisoformat(found["start"]),
            datetime.fromisoformat(found["end"]) if found["end"] else _NEVER,
            datetime.fromisoformat(found["opened_at"]),
            found["ended_by"],
            found["key"],
            found["reasons"],
            found["summary"],
        )
        for found in result["incidents"]
    ]
    return result["judged"], sorted(incidents, key=lambda incident: incident.start)


def delay(incident: Incident, fault: Fault) -> str:
    days = (incident.opened_at - fault.start).days
    return f"; opened {abs(days)} d {'before' if days < 0 else 'after'} the start of the fault's first day"


def report(feed: Feed, judged: int, incidents: list[Incident]) -> None:
    print(f"## {feed.title}\n\n`bnserve backtest FILE {feed.options}` judged {judged:,} steps.")
    for fault in feed.faults:
        found = [incident.described(delay(incident, fault)) for incident in incidents if incident.overlaps(fault)]
        title = f"{fault.key}: {fault.title}" if fault.key else fault.title
        print(
            f"\n### {title}, {fault.first_day} to {fault.last_day or 'the end'}\n", *found or ["No incident."], sep="\n"
        )
    others = [incident.described() for incident in incidents if not any(map(incident.overlaps, feed.faults))]
    print(f"\n### Other incidents: {len(others)}\n", *others, "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--without-unseen", action="store_true", help="for as long as numbers are being set")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for feed in FEEDS if arguments.without_unseen else FEEDS + UNSEEN:
            report(feed, *backtest(feed.file(arguments.data, Path(folder)), feed.options))


if __name__ == "__main__":
    main()
