"""Parse YAML, and refuse a key that a mapping has twice. PyYAML would keep the last, and lose the first in silence."""

from typing import Any

import yaml


def load_yaml(content: bytes | str) -> Any:
    """Return the values of a YAML document, or raise `yaml.YAMLError`."""
    return yaml.load(content, _LoaderOfUniqueKeys)


def load_job_yaml(content: bytes) -> Any:
    """Parse a job file as `load_yaml` does, but keep as text what YAML would misread.

    That is a key such as `no` or `2024`, and a time such as `12:00:00`, which YAML takes for a number in base 60.
    """
    return yaml.load(content, _LoaderOfJobs)


class _LoaderOfUniqueKeys(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Check the keys as they were written. Those that `<<` merges in come later, and may be overridden."""
        mapping = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in mapping.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            line = key.start_mark.line + 1
            if key.value in lines:
                raise yaml.YAMLError(
                    f'"{key.value}" is given twice, in lines {lines[key.value]} and {line}. Join the two into one.'
                )
            lines[key.value] = line
        return mapping


class _LoaderOfJobs(_LoaderOfUniqueKeys):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        for key, value in mapping.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                key.tag = self.DEFAULT_SCALAR_TAG
            if value.tag == "tag:yaml.org,2002:int" and ":" in value.value:
                value.tag = self.DEFAULT_SCALAR_TAG
        return mapping
