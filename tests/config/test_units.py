import pytest

from qmgr.config.units import format_duration, format_size, parse_duration, parse_rate, parse_size, split_address
from qmgr.errors import BadRequest


@pytest.mark.parametrize(
    ("function", "argument", "expected"),
    [
        (parse_duration, "500ms", 0.5),
        (parse_duration, " 30 s ", 30),
        (parse_duration, "1h30m", 5400),
        (parse_duration, "1.5d", 129600),
        (parse_size, "512", 512),
        (parse_size, "64MiB", 64 << 20),
        (parse_size, "64 mib", 64 << 20),
        (parse_size, "1.5GB", 1_500_000_000),
        (parse_rate, "200KiB/s", 204800),
        (parse_rate, "2Mbit/s", 250_000),
        (split_address, "hq.example.com:1414", ("hq.example.com", 1414)),
        (split_address, "[::1]:65535", ("::1", 65535)),
        (format_duration, 0, "0s"),
        (format_duration, 0.25, "250ms"),
        (format_duration, 1.5, "1.5s"),
        (format_duration, 59.99, "59s"),
        (format_duration, 240, "4m"),
        (format_duration, 7530, "2h5m"),
        (format_duration, 7 * 86400, "7d"),
        (format_size, 512, "512B"),
        (format_size, 1536, "1.5KiB"),
        (format_size, (1 << 20) - 1, "1MiB"),
    ],
)
def test_units_are_parsed_and_formatted(function, argument, expected):
    assert function(argument) == expected


@pytest.mark.parametrize(
    ("function", "invalid_text"),
    [
        (parse_duration, ["", "30", "-1s", "1M", "1,5s", "infs", "1e9s", "5 minutes", "99999d", "9" * 400 + "s"]),
        (parse_size, ["", "64M", "-1", "1,5GB", "nan", "9999999PiB"]),
        (parse_rate, ["200KiB", "2Mb/s", "0B/s", "1MB/h"]),
        (split_address, ["hq", "hq:0", "hq:65536", ":1414", "::1:1414", "hq(1414)", "http://hq:80", "h q:1", "hq:1\n"]),
    ],
)
def test_ambiguous_or_malformed_value_is_rejected(function, invalid_text):
    for text in invalid_text:
        with pytest.raises(BadRequest):
            function(text)
