"""All that reading an earlier release's records needs. Each function takes a record's content and gives today's."""

from typing import Any

Content = dict[str, Any]


def _tuning(content: Content) -> Content:
    return content | {"kind": "tuning"}


def with_decisions(content: Content) -> Content:
    """A pack or a registration, whose only decisions were `tunings`."""
    return content | {"decisions": list(map(_tuning, content["tunings"]))} if "tunings" in content else content


def member(content: Content) -> Content:
    """Its `option` named a tuning and one of that's candidates."""
    if not (option := content.get("option")):
        return content
    return content | {"when": [option], "stand_in": f"{option[0]}-s{content['seed']}"}


def choice(content: Content) -> Content:
    if "tuning" not in content:
        return content
    ruling = {"outcome": content["chosen"], "figures": content["tried"]}
    return content | {"decision": _tuning(content["tuning"]), "ruling": ruling}
