"""Long names are shown whole on a phone, and wrap only between their words."""

import pytest

from tests.protocols.http.console.browser import PHONE

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

HQ = "Центральный_офис_Москва"
#: Returns each word of a name that is split across lines, or lies outside the viewport or the name's box.
FIND_UNREADABLE_WORDS = r"""(names) => names.flatMap((name) => {
    const box = name.getBoundingClientRect();
    const textNodes = [...name.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE);
    return textNodes.flatMap((node) => [...node.data.matchAll(/[\p{L}\d]+/gu)].filter((word) => {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        const rects = range.getClientRects();
        return rects.length !== 1 || rects[0].right > Math.min(box.right + 1, innerWidth);
    }).map(([word]) => word));
})"""


@pytest.mark.parametrize("shop_count", [2, 8], ids=["diagram", "tiles"])
def test_long_names_are_readable(network, open_console, shop_count):
    shops = ["SHOP_FRANKFURT_AM_MAIN_SUED_02", *(f"Магазин_Казань_Баумана_{n:03}" for n in range(1, shop_count))]
    text = f'insecure = true\nmanaged_by = "{HQ}"\n[nodes."{HQ}"]\naddress = "<HQ>"\nhttp = "<http>"\n'
    tab = open_console(network(text + "".join(f'[nodes."{shop}"]\n' for shop in shops))[HQ].start(), **PHONE)
    for location in ("", "channels", "queues"):
        tab.navigate(location)
        for shop in shops:
            expect(tab.main).to_contain_text(shop)
        assert tab.page.locator("bdi:visible").evaluate_all(FIND_UNREADABLE_WORDS) == [], location
        assert tab.fits_viewport()
