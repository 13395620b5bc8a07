"""The paper's algorithms, the rest of docs/api.md and Keras's options in plain float64 NumPy."""

import numpy as np

VARIANTS = ["vanilla", "noise_adaptive", "v_corrected", "uncorrected"]


class Twin:
    def __init__(self, weights, horizon=None, c0=None, variant="vanilla", **options):
        self.x = [np.array(x, "float64") for x in weights]
        self.m = [np.zeros_like(x) for x in self.x]
        self.v = [np.zeros_like(x) for x in self.x]
        self.average = None
        self.waiting = []
        self.s = self.skipped = self.longest = self.doublings = 0
        self.horizon, self.variant, self.option = horizon, variant, options.get
        self.beta_1 = options.get("beta_1", 0.9)
        self.is_paced = horizon is None and c0 is not None
        self.eta = c0 or options["learning_rate"]
        if horizon and c0:
            self.eta = c0 * np.sqrt(1 - self.beta_2_at(0))

    def beta_2_at(self, s):
        if self.horizon:
            return self.option("beta_2", 1 - 1 / np.longdouble(self.horizon))
        return self.option("beta_2", (1 - 1 / np.longdouble(s + 4000)) ** 8)

    @property
    def beta_2(self):
        return self.beta_2_at(self.s)

    @property
    def epsilon(self):
        return self.option("epsilon_0", 1e-6) * np.sqrt(1 - self.beta_2)

    def gain(self, i):
        if not self.is_paced:
            return 1
        if self.x[i].ndim < 2:
            return 2
        return np.clip(9 / np.sqrt(self.x[i].size / self.x[i].shape[-1]), 0.25, 3)

    def scheduled_eta(self):
        eta = self.eta(self.s - 1) if callable(self.eta) else self.eta
        if self.is_paced:
            return eta * min(1, 0.1 + 0.9 * self.s / 100) / np.sqrt(self.s + 300)
        if self.option("schedule") != "cosine":
            return eta
        warmup = self.horizon / 20
        if self.s < warmup:
            return eta * self.s / warmup
        done = min(1, (self.s - warmup) / (self.horizon - warmup))
        return eta * (0.01 + 0.99 * (1 + np.cos(np.pi * done)) / 2)

    def corrected(self, eta):
        kept = self.beta_2**self.s
        if self.horizon is None:
            kept = np.prod([self.beta_2_at(k + 1) for k in range(self.s)])
        of_m, of_v = 1 - self.beta_1**self.s, np.sqrt(1 - kept)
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

    def guarded(self, g):
        if not self.option("spike_guard", True):
            return g
        norm, limit = (
            np.sqrt(sum(np.sum(x**2) for x in g.values())),
            self.longest * 2**self.doublings,
        )
        far = 10 * max(1, 100 / self.s**2)
        if 0 < far * limit < norm:
            self.doublings += 1
            return {i: x * limit / norm for i, x in g.items()}
        self.doublings = 0 if norm > far * self.longest else max(0, self.doublings - 0.25)
        self.longest = max(self.longest, norm)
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
        self.update(self.guarded(self.clipped(g)))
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
            b = np.sqrt(self.v[i]) + self.epsilon_s
            self.x[i] = self.x[i] - self.gain(i) * self.eta_s * self.m[i] / b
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
