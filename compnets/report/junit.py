"""A check's results as JUnit XML: a test case for each subject and law, red where the command would be."""

import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from compnets.engine.results.result import Report, Result
from compnets.report.checks import cause, place_of, verdict

# XML 1.0 cannot hold these at all, even as character references.
_FORBIDDEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ELEMENTS = {  # an inconclusive check is no pass, and CI would count a skipped case as one
    "falsified": "failure",
    "unexpected pass": "failure",
    "inconclusive": "failure",
    "error": "error",
    "expected failure": "skipped",
}


def junit_xml(report: Report, project: Path) -> bytes:
    """Files are named from the folder `project`."""
    kinds = Counter(_ELEMENTS.get(verdict(result)) for result in report.results)
    counts = {
        "tests": str(len(report.results)),
        "failures": str(kinds["failure"]),
        "errors": str(kinds["error"]),
        "skipped": str(kinds["skipped"]),
    }
    suites = ElementTree.Element("testsuites", counts, name="compnets")
    suite = ElementTree.SubElement(suites, "testsuite", counts, name="compnets")
    suite.extend(_case(result, project) for result in report.results)
    ElementTree.indent(suites)
    xml = _FORBIDDEN.sub(_spelled_out, ElementTree.tostring(suites, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{xml}\n'.encode()


def _case(result: Result, project: Path) -> ElementTree.Element:
    case = ElementTree.Element("testcase", classname=result.subject, name=result.law)
    file, line = place_of(result, project, project)
    if file:
        case.set("file", file)
    if line:
        case.set("line", str(line))
    properties = ElementTree.SubElement(case, "properties")
    ElementTree.SubElement(properties, "property", name="compnets", value=result._as_property())
    if element := _ELEMENTS.get(verdict(result)):
        ElementTree.SubElement(case, element, type=verdict(result), message=cause(result)).text = str(result)
    else:
        ElementTree.SubElement(case, "system-out").text = str(result)
    return case


def _spelled_out(character: re.Match[str]) -> str:
    return character[0].encode("unicode_escape").decode()
