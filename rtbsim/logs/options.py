"""The options of `read_log`, validated."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypedDict
from zoneinfo import available_timezones

from rtbsim._core.validation import validate_choice, validate_float
from rtbsim.errors import InputError, format_parameter
from rtbsim.logs.raw_table import truncate_repr

MONEY_DIVISORS = {"impression": 1, "cpm": 1_000, "micros": 1_000_000}
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86_400.0}
_CHOICES = {"unit": MONEY_DIVISORS, "decimal": ".,", "duplicates": ("first", "last", "keep")}


class ReadKeywords(TypedDict, total=False):
    """The keyword-only arguments of `read_log`."""

    unit: str | None
    columns: Mapping[str, str] | None
    advertiser: str | int | None
    first_price: bool | None
    time_format: str | None
    decimal: str | None
    timezone: str | None
    source_timezone: str | None
    exchange_rates: Mapping[str, float] | None
    duplicates: str | None


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read_log`, which describes each field."""

    nonclick_weight: float = 1
    unit: str | None = None
    columns: Mapping[str, str] | None = None
    advertiser: str | int | None = None
    first_price: bool | None = None
    time_format: str | None = None
    decimal: str | None = None
    timezone: str | None = None
    source_timezone: str | None = None
    exchange_rates: Mapping[str, float] | None = None
    duplicates: str | None = None

    @classmethod
    def from_keywords(cls, **keywords: Any) -> ReadOptions:
        """Return the options, refusing a keyword that is not a field."""
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in keywords if name not in names]:
            raise InputError(f"{unknown[0]!r} is not an option of read_log: use {', '.join(names)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        label = f"{_format_name('nonclick_weight')} (100 if one non-click in 100 was kept)"
        validate_float(label, self.nonclick_weight, 1)
        for name, choices in _CHOICES.items():
            if getattr(self, name) is not None:
                validate_choice(_format_name(name), getattr(self, name), *choices)
        is_pattern = isinstance(self.time_format, str) and "%" in self.time_format
        if self.time_format is not None and not is_pattern:
            label = f"{_format_name('time_format')}, unless a pattern such as '%d/%m/%Y',"
            validate_choice(label, self.time_format, *SECONDS_PER_UNIT)
        if self.first_price not in (None, True, False):
            raise InputError(f"first_price must be True or False, not {self.first_price!r}")
        pairs = self.columns.items() if isinstance(self.columns, Mapping) else [(None, None)]
        if self.columns and not all(isinstance(name, str) for pair in pairs for name in pair):
            raise InputError(
                f"columns must map headers to meanings, as in {{'paid': 'price'}}, "
                f"not {truncate_repr(self.columns)}"
            )
        for name in ("timezone", "source_timezone"):
            zone = getattr(self, name)
            if zone is not None and not (isinstance(zone, str) and zone in available_timezones()):
                raise InputError(
                    f"{_format_name(name)} must be an IANA time zone such as 'America/New_York', "
                    f"not {truncate_repr(zone)}"
                )
        if self.exchange_rates is not None:
            self._validate_exchange_rates(self.exchange_rates)

    @staticmethod
    def _validate_exchange_rates(rates: object) -> None:
        name = _format_name("exchange_rates")
        if not (
            isinstance(rates, Mapping) and rates and all(isinstance(code, str) for code in rates)
        ):
            example = format_parameter("exchange_rates", {"USD": 1, "EUR": 1.1})
            raise InputError(
                f"{name} must map currencies to rates, as in {example}, not {truncate_repr(rates)}"
            )
        for currency, rate in rates.items():
            validate_float(f"{name}: the rate of {truncate_repr(currency)}", rate, 1e-12, 1e12)
        if len({currency.upper() for currency in rates}) < len(rates):
            raise InputError(f"{name} lists a currency twice: {truncate_repr(list(rates))}")


def _format_name(name: str) -> str:
    return format_parameter(name).removesuffix("=")
