import batch_ramp

import amp
from amp.optim.monitor import diagnosis, log


def test_the_report_names_the_spoilt_batch_and_the_line_that_overflows(tmp_path):
    batch_ramp.train(monitor := amp.Monitor(tmp_path / "run.jsonl"))
    batch, overflow = diagnosis.diagnose(log.read(monitor.path))
    assert (batch.cause, batch.step) == ("a bad batch", batch_ramp.SPOILT)
    assert overflow.cause == "forward overflow"
    assert "covariance = h.T @ h" in overflow.detail
