"""The report as one HTML file that needs no other, and no network."""

from pathlib import Path

from bndiag.records import Report
from bndiag.reports import phrases
from bndiag.support.wording import printable
from bndiag.version import __version__


def to_html(report: Report) -> str:
    import jinja2  # these take about half a second to import
    from markupsafe import Markup

    from bndiag.reports import charts

    def as_text(value: object) -> object:
        return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        finalize=as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": phrases.figure, "percent": phrases.percent, "ulps": phrases.ulps}
    page = environment.get_template("report.html").render(
        report=report, phrases=phrases, charts=charts, version=__version__
    )
    return page.encode("ascii", "xmlcharrefreplace").decode() + "\n"  # whatever standard output's encoding is
