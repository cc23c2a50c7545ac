"""The meaning, unit and parser of each column of a log, inferred from its headers and sample."""

import polars as pl

from rtbsim.errors import InputError, format_parameter
from rtbsim.logs.options import ReadOptions
from rtbsim.logs.raw_table import RawTable, truncate_repr
from rtbsim.logs.schema import currencies, headers, inference, roles, scalars, timestamps
from rtbsim.logs.schema.features import Feature

TIME_ROLES = ("time", "conversion_time")


class ColumnMapping:
    """How the columns of `table` map to roles and features, given `options`.

    is_frame_input: whether `table` is a frame passed to `load_log`.
    """

    def __init__(self, table: RawTable, options: ReadOptions, is_frame_input: bool) -> None:
        self.options = options
        self.is_frame_input = is_frame_input
        self.declared = headers.resolve_declared_columns(table, options.columns or {})
        self.table = table = inference.infer_meanings(table, self.declared)
        self.roles, self.excluded_columns = headers.assign_roles(table, self.declared)
        currency_columns = currencies.find_currency_columns(table, self.declared)
        self.currencies = currencies.get_currencies(self.roles, currency_columns)
        if options.exchange_rates:
            self.excluded_columns |= dict.fromkeys(currency_columns, "its currencies are converted")
        assigned_headers = {*self.roles.values(), *self.excluded_columns}
        feature_headers = [name for name in table.get_headers() if name not in assigned_headers]
        self.decimal = options.decimal or self._infer_decimal_mark(feature_headers)
        self.features = [
            Feature.from_column(table, header, self.declared.get(header), self.decimal)
            for header in feature_headers
        ]
        self.units = self._resolve_units()
        self.times = {
            role: timestamps.parse_time(table, self.roles[role], options, self.decimal)
            for role in (*TIME_ROLES, "calendar_time")
            if role in self.roles
        }

    def is_undeclared(self, header: str) -> bool:
        """Return whether neither the `columns` option nor the format defines `header`."""
        return header not in self.declared and not self.table.is_declared(header)

    def list_numeric_role_headers(self) -> list[str]:
        """Return the headers of the roles that may be parsed as numbers."""
        return [header for role, header in self.roles.items() if role not in roles.STRING_ROLES]

    def get_win_flag(self) -> pl.Expr:
        """Return whether each parsed row is a win."""
        return pl.col("won") if "won" in self.roles else pl.col("price").is_not_null()

    def get_downsampling_weight(self) -> pl.Expr:
        """Return each parsed row's weight according to the `nonclick_weight` option."""
        return pl.when("click").then(1.0).otherwise(float(self.options.nonclick_weight))

    def _infer_decimal_mark(self, feature_headers: list[str]) -> str:
        numeric_headers = self.list_numeric_role_headers()
        if not self.table.is_typed:
            numeric_headers += [
                header
                for header in feature_headers
                if self.is_undeclared(header) and not headers.infer_feature_type(header)
            ]
        return scalars.infer_decimal_mark(self.table.sample.select(numeric_headers))

    def _resolve_units(self) -> dict[str, str | None]:
        """Return the unit of each money role: its header's, the format's, the option's or None."""
        default_unit = self.options.unit
        known_units = {
            role: headers.get_unit(header) or self.table.unit
            for role, header in self.roles.items()
            if role in headers.MONEY_ROLES
        }
        if default_unit and all(known_units.values()) and default_unit not in known_units.values():
            raise InputError(
                f"{self.table.name} is known to be in {truncate_repr(known_units['price'])}; "
                f"remove {format_parameter('unit', default_unit)}"
            )
        if self.is_frame_input and not any(known_units.values()):
            default_unit = default_unit or "impression"
        return {role: unit or default_unit for role, unit in known_units.items()}
