"""The metadata of logs that earlier releases wrote, as the present format has it."""

from reweigh._support.documents import Document


def upgraded_log(metadata: Document) -> Document:
    header = metadata["header"]
    # Before version 4, only a log's origin vouches: a run of ours, or an array of contexts.
    is_ours = "-" in header["run_id"] or header["run_id"].startswith("live")
    named = header["feature_names"] if header["named_contexts"] and not is_ours else []
    unvouched = [name for name in named if name != header.get("position")]
    absent_from_version_1: Document = {"extra_types": {}, "digest": None}
    return absent_from_version_1 | metadata | {"header": {"unvouched": unvouched} | header}
