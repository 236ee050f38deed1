"""Categories, relations and deliveries on the pages, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from bn_client import Client
from tests.dashboard.pages import PHONE, card, fits_its_width, paste, read_chart, rows_of, status
from tests.support.api import unique_name
from tests.support.trips import BY_DAY, FAULTS, date, day, trips

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "measure"),
    [("dropped", "carriershare of =1+1"), ("shuffled", "minutesrank correlation with distance")],
)
def test_a_deliverys_fault_is_drawn_and_its_command_lets_the_file_pass(page, server, fault, measure):
    name, broken = unique_name(), FAULTS[fault][0](day(38))
    with Client(server.url) as client:
        client.fit(name, trips(35), **BY_DAY)
        for number in (35, 36, 37):
            client.check(name, day(number), at=date(number))
        [incident] = client.check(name, broken, at=date(38)).incidents
        page.set_viewport_size(PHONE)
        page.goto(f"{server.url}/#/layers/{name}")
        expect(status(page)).to_have_text("Incident")
        expect(page.get_by_text("Watched as categories: carrier, email (its values stay private).")).to_be_visible()
        expect(card(page, "Deliveries").first.locator(".bars").first).to_be_visible()
        expect(card(page, "carrier, in the deliveries").filter(has_text="<b>EV</b>")).to_be_visible()
        expect(read_chart(page, "The latest steps", "ArrowLeft", "ArrowLeft")).to_contain_text(f"Rows{len(day(37))}")
        assert fits_its_width(page) and page.locator("main b").count() == 0
        assert "secret" not in page.locator("main").inner_text().lower()

        rows_of(page, "Incidents").get_by_role("link", name=incident.summary).click()
        expect(page.locator("h2", has_text=measure)).to_have_text(measure)
        expect(page.locator(".chart .dots.unusual").first).to_have_attribute("d", re.compile("^M"))
        assert fits_its_width(page)
        paste(page, "accept")
        expect(status(page)).to_have_text("Accepted")
        assert not client.check(name, broken, at=date(38)).unusual
