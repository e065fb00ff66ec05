"""What plugins hand over, and what the core makes of it."""

from types import MappingProxyType

from msprobe_core.hookspecs import hookimpl
from msprobe_core.plugins import Plugins


def test_any_mapping_may_be_offered():
    class Plugin:
        @hookimpl
        def msprobe_alert_rules(self):
            return MappingProxyType({"Mine": object})

    assert Plugins([Plugin()]).alert_rules()["Mine"] is object
