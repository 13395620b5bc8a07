"""TensorBoard's event files, written and read without TensorFlow."""

import html
import os
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat import tf as file_system
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

type Curves = dict[str, list[tuple[int, float]]]
type Folder = str | os.PathLike[str]


class Logged(NamedTuple):
    scalars: Curves
    texts: dict[str, tuple[int, str]]


class EventLog:
    """Flushes after each write. Without a folder it writes nothing, as on a second worker."""

    def __init__(self, folder: Folder | None) -> None:
        self.writer = None if folder is None else EventFileWriter(os.fspath(folder))

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self.write_summary(step, Summary(value=values))

    def write_histogram(self, step: int, tag: str, sample: np.ndarray, weights: np.ndarray) -> None:
        """Each value in `sample` stands for `weights` coordinates."""
        finite = np.isfinite(sample)
        if not finite.any():
            return
        sample, weights = sample[finite].astype("float64"), weights[finite]
        counts, edges = np.histogram(sample, 40, weights=weights)
        histogram = HistogramProto(
            min=edges[0], max=edges[-1], num=counts.sum(), bucket_limit=edges[1:], bucket=counts
        )
        self.write_summary(step, Summary(value=[Summary.Value(tag=tag, histo=histogram)]))

    def write_text(self, step: int, tag: str, text: str) -> None:
        # TensorBoard renders Markdown and HTML, so all that could be either is escaped.
        escaped = re.sub(r"[^\w .,:;]|_", lambda match: f"&#{ord(match[0])};", text)
        self.write_summary(step, text_pb(tag, escaped))

    def write_summary(self, step: int, summary: Any) -> None:
        self._add(Event(step=step, summary=Summary.FromString(summary.SerializeToString())))

    def restart_at(self, step: int) -> None:
        """Tells TensorBoard to forget what an interrupted run logged from `step` on."""
        self._add(Event(step=step, session_log=SessionLog(status=SessionLog.START)))

    def close(self) -> None:
        if self.writer:
            self.writer.close()
            self.writer = None

    def _add(self, event: Event) -> None:
        if self.writer:
            event.wall_time = time.time()
            self.writer.add_event(event)
            self.writer.flush()


def read_events(folder: Folder, before: float = np.inf) -> Logged:
    """What `EventLog` wrote there for steps below `before`, less what a restart replaced."""
    events: list[Event] = []
    files = file_system.io.gfile
    names = files.listdir(os.fspath(folder)) if files.isdir(os.fspath(folder)) else []
    loaded = [list(LegacyEventFileLoader(f"{folder}/{n}").Load()) for n in names if "tfevents" in n]
    for file in sorted(filter(None, loaded), key=lambda file: file[0].wall_time):
        for event in file:
            if event.HasField("session_log"):
                events = [e for e in events if e.step < event.step]
            elif event.step < before:
                events.append(event)
    logged = Logged({}, {})
    for event in events:
        for value in event.summary.value:
            if value.HasField("simple_value"):
                logged.scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
            elif value.metadata.plugin_data.plugin_name == "text":
                text = html.unescape(value.tensor.string_val[0].decode())
                logged.texts[value.tag] = event.step, text
    return logged
