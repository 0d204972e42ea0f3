"""A strict reader of Prometheus's text format, with the rules for names that promtool has."""

import collections
import re

LABEL = r'([a-z_]+)="((?:[^"\\\n]|\\["\\n])*)"'
SAMPLE = re.compile(rf"([a-z_]+)(?:\{{((?:{LABEL},)*{LABEL})\}})? (?P<value>[0-9.e+-]+)")
SUFFIXES = {"counter": [""], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}


class Metrics:
    """metrics("name", label="value") gives one sample, or None."""

    def __init__(self):
        self.families = {}  # Their types, by name.
        self.samples = {}

    def __call__(self, family, /, **labels):
        return self.samples.get((family, frozenset(labels.items())))

    def by(self, name, label):
        return {dict(key[1])[label]: value for key, value in self.samples.items() if key[0] == name}


def unescaped(value):
    return re.sub(r"\\(.)", lambda escape: escape[1].replace("n", "\n"), value)


def check_histograms(metrics):
    series = collections.defaultdict(list)
    for (name, labels), value in metrics.samples.items():
        if name.endswith("_bucket"):
            others = dict(labels)
            bound = float(others.pop("le"))
            series[name.removesuffix("_bucket"), frozenset(others.items())].append((bound, value))
    for (name, labels), buckets in series.items():
        bounds, counts = map(list, zip(*buckets, strict=True))
        assert bounds == sorted(set(bounds)), name
        assert counts == sorted(counts), name
        assert buckets[-1] == (float("inf"), metrics.samples[name + "_count", labels])
        assert (name + "_sum", labels) in metrics.samples


def parse_metrics(text):
    assert text.endswith("\n")
    metrics = Metrics()
    lines = iter(text[:-1].split("\n"))
    family = kind = None
    for line in lines:
        if line.startswith("#"):
            family = re.fullmatch(r"# HELP ((?:embank|process)_[a-z_]+) \S.*", line)[1]
            kind = re.fullmatch(rf"# TYPE {family} (\w+)", next(lines))[1]
            assert family not in metrics.families
            assert family.endswith("_total") == (kind == "counter"), family
            assert not family.endswith(("_count", "_sum", "_bucket")), family
            metrics.families[family] = kind
            continue
        sample = SAMPLE.fullmatch(line)
        assert sample, line
        assert sample[1] in [family + suffix for suffix in SUFFIXES[kind]], line
        labels = {name: unescaped(value) for name, value in re.findall(LABEL, sample[2] or "")}
        key = (sample[1], frozenset(labels.items()))
        assert key not in metrics.samples, line
        metrics.samples[key] = float(sample["value"])
    check_histograms(metrics)
    return metrics
