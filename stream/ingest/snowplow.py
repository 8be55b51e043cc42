"""Snowplow's enriched events as tab-separated lines. They get the keys of its JSON form, so one file reads both."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from stream.events import wire
from stream.events.wire import BadEvent
from stream.kafka.log import Message

_COLUMNS = """
app_id platform etl_tstamp collector_tstamp dvce_created_tstamp event event_id txn_id name_tracker v_tracker v_collector
v_etl user_id user_ipaddress user_fingerprint domain_userid domain_sessionidx network_userid geo_country geo_region
geo_city geo_zipcode geo_latitude geo_longitude geo_region_name ip_isp ip_organization ip_domain ip_netspeed page_url
page_title page_referrer page_urlscheme page_urlhost page_urlport page_urlpath page_urlquery page_urlfragment
refr_urlscheme refr_urlhost refr_urlport refr_urlpath refr_urlquery refr_urlfragment refr_medium refr_source refr_term
mkt_medium mkt_source mkt_term mkt_content mkt_campaign contexts se_category se_action se_label se_property se_value
unstruct_event tr_orderid tr_affiliation tr_total tr_tax tr_shipping tr_city tr_state tr_country ti_orderid ti_sku
ti_name ti_category ti_price ti_quantity pp_xoffset_min pp_xoffset_max pp_yoffset_min pp_yoffset_max useragent br_name
br_family br_version br_type br_renderengine br_lang br_features_pdf br_features_flash br_features_java
br_features_director br_features_quicktime br_features_realplayer br_features_windowsmedia br_features_gears
br_features_silverlight br_cookies br_colordepth br_viewwidth br_viewheight os_name os_family os_manufacturer
os_timezone dvce_type dvce_ismobile dvce_screenwidth dvce_screenheight doc_charset doc_width doc_height tr_currency
tr_total_base tr_tax_base tr_shipping_base ti_currency ti_price_base base_currency geo_timezone mkt_clickid mkt_network
etl_tags dvce_sent_tstamp refr_domain_userid refr_dvce_tstamp derived_contexts domain_sessionid derived_tstamp
event_vendor event_name event_format event_version event_fingerprint true_tstamp
"""
COLUMNS = {name: place for place, name in enumerate(_COLUMNS.split())}

_FLAGS = {name for name in COLUMNS if name.startswith("br_features_")} | {"br_cookies", "dvce_ismobile"}
_SCHEMA = re.compile(r"iglu:([^/]+)/([^/]+)/[^/]+/(\d+)-.*")


class _Described(msgspec.Struct):
    schema: str
    data: Any = None


class _Event(msgspec.Struct):
    data: _Described


class _Contexts(msgspec.Struct):
    data: list[_Described]


_EVENT, _CONTEXTS = msgspec.json.Decoder(_Event), msgspec.json.Decoder(_Contexts)


class SnowplowTsv:
    def skim(self, value: bytes, message: Message) -> Mapping[str, Any]:
        cells = value.split(b"\t")
        if len(cells) != len(COLUMNS):
            found = f"has {len(cells)} tab-separated fields, where Snowplow has {len(COLUMNS)}"
            raise BadEvent("wrong_format", f"{found}; check `format` in the sources file")
        return _Line(cells)

    read = skim  # a line decodes only the columns that are asked for


class _Line(Mapping[str, Any]):
    """Decodes a column when it is asked for, which raises BadEvent if its JSON is broken."""

    def __init__(self, cells: list[bytes]) -> None:
        self._cells = cells

    def __getitem__(self, key: str) -> Any:
        if key not in COLUMNS:
            return (self._contexts if key.startswith("contexts_") else self._event)[key]
        text = self._cells[COLUMNS[key]].decode(errors="backslashreplace").rstrip("\r\n")
        if not text:
            return None
        if key.endswith("_tstamp"):
            return f"{text.replace(' ', 'T')}Z"
        return text == "1" if key in _FLAGS else text

    def __iter__(self) -> Iterator[str]:
        return iter(COLUMNS)

    def __len__(self) -> int:
        return len(COLUMNS)

    @property
    def _event(self) -> dict[str, Any]:
        if not (cell := self._cells[COLUMNS["unstruct_event"]]):
            return {}
        event = wire.parse(cell, _EVENT).data
        return {_key_of("unstruct_event", event.schema): event.data}

    @cached_property
    def _contexts(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for cell in (self._cells[COLUMNS["contexts"]], self._cells[COLUMNS["derived_contexts"]]):
            for context in wire.parse(cell, _CONTEXTS).data if cell else ():
                found.setdefault(_key_of("contexts", context.schema), []).append(context.data)
        return found


@lru_cache(maxsize=1024)
def _key_of(prefix: str, schema: str) -> str:
    """Such as contexts_com_acme_web_page_1 for iglu:com.acme/WebPage/jsonschema/1-0-2."""
    if not (parts := _SCHEMA.fullmatch(schema)):
        return prefix
    name = re.sub(r"(?<=[^A-Z_])(?=[A-Z])", "_", parts[2])
    return re.sub(r"[.-]", "_", f"{prefix}_{parts[1]}_{name}_{parts[3]}").lower()
