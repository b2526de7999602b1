"""A list of labelled image files."""

from dataclasses import dataclass, field


@dataclass
class Files:
    """One split. Paths are plain strings, which take a fraction of a Path's memory."""

    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    weights: dict[str, float] = field(default_factory=dict)  # By path. Of all files, or of none.
    subjects: dict[str, str] = field(default_factory=dict)  # Likewise.
    slices: dict[str, str] = field(default_factory=dict)
    picked: set[str] = field(default_factory=set)  # Those that may neither test nor calibrate.
    targets: dict[str, dict[str, str | None]] = field(default_factory=dict)  # If there are several.

    def add(self, path: str, label: str) -> None:
        self.paths.append(path)
        self.labels.append(label)
