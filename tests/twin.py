"""The paper's algorithms and Keras's options in plain float64 NumPy."""

import numpy as np

VARIANTS = ["vanilla", "noise_adaptive", "v_corrected", "uncorrected"]


class Twin:
    def __init__(self, weights, horizon, c0=None, variant="vanilla", **options):
        self.x = [np.array(x, "float64") for x in weights]
        self.m = [np.zeros_like(x) for x in self.x]
        self.v = [np.zeros_like(x) for x in self.x]
        self.average = None
        self.waiting = []
        self.s = self.skipped = 0
        self.horizon, self.variant, self.option = horizon, variant, options.get
        self.beta_1 = options.get("beta_1", 0.9)
        self.beta_2 = options.get("beta_2", 1 - 1 / np.longdouble(horizon))
        self.epsilon = options.get("epsilon_0", 1e-6) * np.sqrt(1 - self.beta_2)
        self.eta = options["learning_rate"] if c0 is None else c0 * np.sqrt(1 - self.beta_2)

    def scheduled_eta(self):
        eta = self.eta(self.s - 1) if callable(self.eta) else self.eta
        if self.option("schedule") != "cosine":
            return eta
        warmup = self.horizon / 20
        if self.s < warmup:
            return eta * self.s / warmup
        done = min(1, (self.s - warmup) / (self.horizon - warmup))
        return eta * (0.01 + 0.99 * (1 + np.cos(np.pi * done)) / 2)

    def corrected(self, eta):
        of_m, of_v = 1 - self.beta_1**self.s, np.sqrt(1 - self.beta_2**self.s)
        return {
            "vanilla": (eta * of_v / of_m, self.epsilon * of_v),
            "noise_adaptive": (eta / of_m, self.epsilon),
            "v_corrected": (eta * of_v, self.epsilon * of_v),
            "uncorrected": (eta, self.epsilon),
        }[self.variant]

    def clipped(self, g):
        if limit := self.option("clipvalue"):
            return {i: np.clip(x, -limit, limit) for i, x in g.items()}
        if limit := self.option("clipnorm"):
            return {i: x * limit / max(limit, np.linalg.norm(x)) for i, x in g.items()}
        if limit := self.option("global_clipnorm"):
            norm = np.sqrt(sum(np.sum(x**2) for x in g.values()))
            return {i: x * limit / max(limit, norm) for i, x in g.items()}
        return g

    def apply(self, gradients):
        self.waiting.append(gradients)
        k = self.option("gradient_accumulation_steps", 1)
        if len(self.waiting) < k:
            return
        given = [
            [np.float64(g) for g in gs if g is not None] for gs in zip(*self.waiting, strict=True)
        ]
        self.waiting = []
        if self.option("skip_nonfinite") and not all(np.isfinite(gs).all() for gs in given):
            self.skipped += 1
            return
        self.s += 1
        scale = k * self.option("loss_scale_factor", 1)
        g = {i: sum(gs) / scale for i, gs in enumerate(given) if gs}
        for i in self.option("overwritten", []):
            if g.pop(i, None) is not None:
                self.x[i] = np.max(given[i], axis=0)
        self.update(self.clipped(g))
        if self.option("use_ema"):
            self.update_average(g)

    def update(self, gradients):
        eta = self.scheduled_eta()
        self.eta_s, self.epsilon_s = self.corrected(eta)
        for i, g in gradients.items():
            if i not in self.option("excluded", []):
                self.x[i] = self.x[i] * (1 - self.option("weight_decay", 0) * eta)
            self.m[i] = self.beta_1 * self.m[i] + (1 - self.beta_1) * g
            self.v[i] = self.beta_2 * self.v[i] + (1 - self.beta_2) * g**2
            self.x[i] = self.x[i] - self.eta_s * self.m[i] / (np.sqrt(self.v[i]) + self.epsilon_s)
            if i in self.option("non_negative", []):
                self.x[i] = np.maximum(self.x[i], 0)

    def update_average(self, moved):
        self.average = self.average or list(self.x)
        momentum, period = self.option("ema_momentum", 0.99), self.option("ema_overwrite_frequency")
        for i in moved:
            self.average[i] = momentum * self.average[i] + (1 - momentum) * self.x[i]
            if period and self.s % period == 0:
                self.x[i] = self.average[i]

    def finalize(self):
        for i, average in enumerate(self.average or []):
            if i not in self.option("overwritten", []):
                self.x[i] = average
