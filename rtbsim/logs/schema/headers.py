"""Derive a column's role, unit, feature type or exclusion reason from its header."""

import re
from collections.abc import Mapping
from functools import lru_cache

from rtbsim.columns import ROLES
from rtbsim.errors import InputError, format_parameter
from rtbsim.logs.raw_table import RawTable, truncate_repr

FEATURE_TYPES = ("number", "category", "tags")
MONEY_ROLES = ("price", "floor", "bid", "true_price")
_ALIASES_BY_ROLE = {
    "click": "clicks clicked isclick isclicked hasclick clk label",
    "price": "payprice paidprice pricepaid payingprice winprice winningprice clearingprice "
    "marketprice cost spend cpm",
    "time": "timestamp ts datetime eventtime bidtime requesttime timeutc timestamputc",
    "floor": "floorprice bidfloor impbidfloor slotprice reserve reserveprice",
    "bid": "bidprice biddingprice bidamount",
    "won": "win iswin iswon impression impressions",
    "pctr": "predictedctr predctr pclick",
    "user": "userid uid ipinyouid",
    "conversion": "conversions converted isconversion",
    "weight": "sampleweight",
    "first_price": "isfirstprice",
}
_ROLE_BY_ALIAS = {name: role for role, names in _ALIASES_BY_ROLE.items() for name in names.split()}
_ROLE_BY_ALIAS |= {role.replace("_", ""): role for role in ROLES}
MONEY_UNITS = {"cpm": "cpm", "micros": "micros", "perimpression": "impression"}
TIME_UNITS = {
    **dict.fromkeys(("seconds", "secs", "sec", "s"), "s"),
    **dict.fromkeys(("milliseconds", "millis", "ms"), "ms"),
    **dict.fromkeys(("microseconds", "usec", "us"), "us"),
    "ns": "ns",
}
CURRENCIES = {
    *("usd", "eur", "gbp", "jpy", "cny", "rmb", "inr", "aud", "cad", "chf", "brl", "krw", "rub"),
    *("mxn", "sek", "nok", "dkk", "pln", "sgd", "hkd", "nzd", "zar", "idr"),
}
ROW_ID_PATTERN = (
    r"id|uuid|guid|(.*_)?(bid|request|req|auction|impression|imp|event|opportunity)"
    r"_?(id|uuid|guid|key)(_?64)?|bidrequestid"
)

IDENTIFIER_REASON = "an id or address of one request"
OUTCOME_REASON = "its name suggests that it leaks the click, the win or the price"
DATE_REASON = "a date or time"
UNNAMED_REASON = "it has no header"
_EXCLUSION_REASONS = {
    "date": DATE_REASON,
    r"unnamed_[1-9]\d*": UNNAMED_REASON,
    rf"{ROW_ID_PATTERN}|index|row|unnamed(_0)?|(.*_)?(ip|ip_address|url)": IDENTIFIER_REASON,
    r"(.*_)?(n?click(s|ed)?|clk|conv|conversions?|converted|revenue|dwell|attribution|cpo"
    r"|price|cost|spend|paid|cpm|cpc|micros|win|winning|won|loss|lost)"
    r"(_.*)?|.*_bid": OUTCOME_REASON,
}
_TAGS_PATTERN = r"(.*_|user)?(tags?|segments|keywords|interests)"
_CATEGORY_PATTERN = (
    r"(.*_)?(id|code|zip|postcode|region|city|country|advertiser|campaign|creative|publisher"
    r"|site|domain|exchange|weekday|placement|line_?item|ad_?unit|ad_?group|deal|ssp|type)"
    r"|(ad|app|site|slot|device|campaign|creative|publisher|placement|lineitem|adunit|deal|tag)id"
)
# Names of enumerations, OpenRTB's among them, whose values are categories if they are integers.
_INTEGER_CODE_PATTERN = (
    r"(.*_)?(cat|category|categorical|c)_?\d+|(.*_)?(cat|category|channel|pos|os|osv|browser"
    r"|gender|carrier|isp|language|lang|make|model|brand|device|geo|dma|metro|state|province|app"
    r"|format|slot|segment|source|seat|network|vertical|genre|platform|api|protocol|plcmt|hash"
    r"|linearity|startdelay|playbackmethod|context|qagmediarating|prodq|mccmnc|asn|enum|dow"
    r"|day_?of_?week|slotvisibility|slotformat|adexchange|zipcode|[a-z]*type|crid|cid"
    r"|(pub|publisher|seller|buyer|seat|advertiser|channel|geo|region|city|country|category"
    r"|exchange|domain|segment|os|browser|order|account|content|zone|source)id)"
)


@lru_cache(maxsize=8_192)
def normalize_header(header: str) -> str:
    """Return `header` in snake case: `Pay Price` and `payPrice` become `pay_price`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", header).lower()))


def get_key(header: str) -> str:
    """Return `header` in lower case without separators, for comparison."""
    return normalize_header(header).replace("_", "")


def _split_words(header: str) -> list[str]:
    return normalize_header(header).replace("per_impression", "perimpression").split("_")


def get_unit(header: str, units: Mapping[str, str] = MONEY_UNITS) -> str | None:
    """Return the unit that `header` states, as in `price_cpm` or `time_ms`."""
    if units is MONEY_UNITS and get_key(header) == "impbidfloor":  # OpenRTB defines it as a CPM
        return "cpm"
    matches = [units[word] for word in _split_words(header) if word in units]
    return matches[0] if len(matches) == 1 else None  # `cpm_micros` is in neither unit


def get_currency(header: str) -> str | None:
    """Return the currency that a header states, as in `price_usd`."""
    return next((word.upper() for word in _split_words(header) if word in CURRENCIES), None)


def get_role(header: str) -> str | None:
    """Return the role that `header` names, with or without a unit."""
    if get_key(header) in _ROLE_BY_ALIAS:
        return _ROLE_BY_ALIAS[get_key(header)]
    for units, roles in ((MONEY_UNITS, MONEY_ROLES), (TIME_UNITS, ("time",))):
        candidate = _ROLE_BY_ALIAS.get(
            "".join(word for word in _split_words(header) if word not in units)
        )
        if candidate in roles and get_unit(header, units):
            return candidate
    return None


def _get_role_with_currency(header: str) -> str | None:
    candidate = get_role("_".join(word for word in _split_words(header) if word not in CURRENCIES))
    return candidate if candidate in MONEY_ROLES else None


def is_integer_code(header: str) -> bool:
    """Return whether integers under `header` are categories, as under `devicetype` or `cat1`."""
    return bool(re.fullmatch(_INTEGER_CODE_PATTERN, normalize_header(header)))


def infer_feature_type(header: str) -> str | None:
    """Return the feature type that `header` implies regardless of the column's values."""
    name = normalize_header(header)
    return (
        "tags"
        if re.fullmatch(_TAGS_PATTERN, name)
        else "category"
        if re.fullmatch(_CATEGORY_PATTERN, name)
        else None
    )


def resolve_declared_columns(table: RawTable, columns: Mapping[str, str]) -> dict[str, str]:
    """Return the `columns` option, validated and keyed by the headers of `table`."""
    header_by_key = {get_key(name): name for name in table.get_headers()} | {
        name: name for name in table.get_headers()
    }
    meanings = (*ROLES, *FEATURE_TYPES, "advertiser", "id", "currency", "ignore")
    declared = {}
    for header, meaning in columns.items():
        if meaning not in meanings and header in meanings:
            header, meaning = meaning, header
        if meaning not in meanings:
            raise InputError(
                f"{format_parameter('columns', {header: meaning}):.200}: the meaning must be one "
                f"of {', '.join(meanings)}"
            )
        if header not in header_by_key and get_key(header) not in header_by_key:
            available = truncate_repr(table.get_headers(), 300)
            raise InputError(
                f"{table.name} has no column {truncate_repr(header)}; it has {available}"
            )
        declared[header_by_key.get(header) or header_by_key[get_key(header)]] = meaning
    return declared


def assign_roles(
    table: RawTable, declared: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the header of each role, and the reason for each excluded column.

    declared: the meanings from the `columns` option. All remaining columns are features.
    """
    role_by_header = {header: get_role(header) for header in table.get_headers()}
    for header in filter(
        get_currency, role_by_header
    ):  # `price_usd` is the price unless there is `price`
        if (money_role := _get_role_with_currency(header)) and money_role not in map(
            get_role, role_by_header
        ):
            role_by_header[header] = money_role
    if table.is_native:
        role_by_header |= {
            header: header if header in ROLES else None for header in table.verbatim_columns
        }
    roles: dict[str, str] = {}
    excluded_columns: dict[str, str] = {}
    schema = table.schema
    for header, named_role in role_by_header.items():
        meaning = declared.get(header) or table.meanings.get(header) or named_role
        if meaning == "ignore":
            excluded_columns[header] = "declared as 'ignore'"
        elif meaning == "id":
            excluded_columns[header] = IDENTIFIER_REASON
        elif header not in declared and meaning in ROLES and meaning in declared.values():
            excluded_columns[header] = f"another column is declared as the {meaning}"
        elif meaning in roles:
            raise InputError(
                f"{table.name}: both {truncate_repr(roles[meaning])} and {truncate_repr(header)} "
                f"could be the {meaning}; "
                f"choose with {format_parameter('columns', {header: meaning}):.200}"
            )
        elif meaning in ROLES:
            roles[meaning] = header
        elif not meaning and not table.is_declared(header):
            if reason := table.excluded_columns.get(header) or get_exclusion_reason(header):
                excluded_columns[header] = reason
            elif schema[header].is_temporal():
                excluded_columns[header] = DATE_REASON
    for required_role in ("click", "price"):
        if required_role not in roles:
            raise InputError(
                f"{table.name} has no {required_role} column among "
                f"{truncate_repr(table.get_headers(), 300)}; "
                f"name it with {format_parameter('columns', {'HEADER': required_role})}"
            )
    return roles, excluded_columns


def get_exclusion_reason(header: str) -> str | None:
    """Return the reason why a column named `header` is not a feature, or None."""
    name = normalize_header(header) or "unnamed"
    return next(
        (reason for pattern, reason in _EXCLUSION_REASONS.items() if re.fullmatch(pattern, name)),
        None,
    )
