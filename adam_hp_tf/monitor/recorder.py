"""Keeps what the monitor measures: in memory, in TensorBoard and, for findings, on the console."""

import collections
import math

from adam_hp_tf.monitor.diagnose import findings
from adam_hp_tf.monitor.measure.adaptivity import Reading
from adam_hp_tf.monitor.measure.estimators import Gradients, Trends, norm_from
from adam_hp_tf.monitor.measure.layers import layer_of, sum_by_layer
from adam_hp_tf.monitor.show import dashboard
from adam_hp_tf.monitor.show.events import Curves, EventLog, Folder, read_events


class Recorder:
    """The record of one run, which has made `done` updates so far."""

    def __init__(self, folder: Folder | None, done: int) -> None:
        self.folder, self.events = folder, EventLog(None)
        self.history: Curves = {}
        self.findings: list[findings.Finding] = []
        self.trends = Trends()
        self.gradient_watch = findings.GradientWatch()
        self.denominator_watch = findings.DenominatorWatch()
        if folder is not None and done > 0:
            self._resume(folder, done)

    def open(self, done: int) -> None:
        self.events.close()
        self.events = EventLog(self.folder)
        self.events.restart_at(done + 1)
        self.events.write_summary(done + 1, dashboard.layout())

    def add_gradients(self, step: int, gradients: Gradients, model_name: str) -> None:
        layers = _layers(gradients, model_name)
        scalars = gradients.scalars()
        scalars |= self.trends.add(step, scalars)
        if gradients.norm_sq is not None:
            for layer, norm_sq in sum_by_layer(layers, gradients.norm_sq).items():
                scalars[f"layers/{layer}/gradient_norm"] = norm_from(norm_sq)
        self._add(step, scalars)
        layer_sq = sum_by_layer(layers, gradients.stochastic_sq)
        self.report(step, self.gradient_watch.look(step, scalars, layer_sq))

    def check_finite(self, step: int, gradients: Gradients, model_name: str) -> None:
        layer_sq = sum_by_layer(_layers(gradients, model_name), gradients.stochastic_sq)
        self.report(step, findings.in_nonfinite(layer_sq))

    def add_reading(self, step: int, reading: Reading) -> None:
        self._add(step, reading.scalars)
        for tag, (sample, weights) in reading.histograms.items():
            self.events.write_histogram(step, tag, sample, weights)
        self.report(step, self.denominator_watch.look(step, reading))

    def report(self, step: int, found: findings.Found) -> None:
        for kind, message in found:
            if all(finding.kind != kind for finding in self.findings):
                self.findings.append(finding := findings.Finding(kind, step, message))
                self.events.write_text(step, f"findings/{kind}", message)
                if self.folder is not None:
                    level = "warning" if finding.is_warning else "advice"
                    print(f"\nConvergenceMonitor {level}, update {step}: {message}", flush=True)

    def _add(self, step: int, scalars: dict[str, float]) -> None:
        for tag, value in scalars.items():
            self.history.setdefault(tag, []).append((step, value))
        self.events.write(step, scalars)

    def _resume(self, folder: Folder, done: int) -> None:
        """Takes up the running estimates and the findings from the events so far."""
        self.history, texts = read_events(folder, before=done + 1)
        points: dict[int, dict[str, float]] = collections.defaultdict(dict)
        for tag, curve in self.history.items():
            for step, value in curve:
                points[step][tag] = value
        for step in sorted(points):
            self.trends.add(step, points[step])
        norms = (x for _, x in self.history.get("gradient/stochastic_norm", []))
        self.gradient_watch.first_norm = next((x for x in norms if 0 < x < math.inf), 0.0)
        self.findings = [
            findings.Finding(tag.removeprefix("findings/"), *text)
            for tag, text in texts.items()
            if tag.startswith("findings/")
        ]


def _layers(gradients: Gradients, model_name: str) -> list[str]:
    return [layer_of(x, model_name) for x in gradients.variables]
