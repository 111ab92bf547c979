"""The kernels of hyper-connections, over the C++ library. `kernels/streams.py` says what they compute."""

from torch import Tensor, float32

from spec_exec.kernels.cpu import commands
from spec_exec.kernels.cpu.library import Runtime
from spec_exec.kernels.streams import StreamKernels, StreamProjection


class CpuStreamKernels(StreamKernels):
    """Each kernel allocates its output, and submits one command that fills it."""

    def __init__(self, runtime: Runtime) -> None:
        self._allocate = runtime.allocate
        self._address = runtime.address
        self._checked = runtime.checked_address
        self._submit = runtime.submit

    def project(self, streams: Tensor, projection: StreamProjection) -> Tensor:
        rows, width = streams.shape
        outputs = len(projection.matrix)
        logits = self._allocate((rows, outputs))
        command = commands.ProjectStreams(
            streams=self._checked(streams, float32, rows, width),
            matrix=self._checked(projection.matrix, float32, outputs, width),
            scales=self._checked(projection.scales, float32, outputs),
            biases=self._checked(projection.biases, float32, outputs),
            logits=self._address(logits),
            rows=rows,
            width=width,
            outputs=outputs,
            norm_eps=projection.norm_eps,
        )
        self._submit(command)
        return logits

    def read(self, streams: Tensor, logits: Tensor, count: int, eps: float) -> Tensor:
        return self._mix(streams, logits, None, count=count, iterations=0, eps=eps)

    def write(self, streams: Tensor, logits: Tensor, output: Tensor, iterations: int, eps: float) -> Tensor:
        count = streams.shape[1] // output.shape[1]
        return self._mix(streams, logits, output, count=count, iterations=iterations, eps=eps)

    def _mix(
        self,
        streams: Tensor,
        logits: Tensor,
        sublayer_output: Tensor | None,
        *,
        count: int,
        iterations: int,
        eps: float,
    ) -> Tensor:
        rows, width = streams.shape
        hidden = width // count
        only_reads = sublayer_output is None
        num_logits = max(logits.shape[1], count if only_reads else count * (count + 2))
        output = self._allocate((rows, hidden if only_reads else width))
        command = commands.MixStreams(
            streams=self._checked(streams, float32, rows, count * hidden),
            logits=self._checked(logits, float32, rows, num_logits),
            sublayer_output=self._checked(sublayer_output, float32, rows, hidden),
            output=self._address(output),
            rows=rows,
            num_streams=count,
            hidden=hidden,
            num_logits=num_logits,
            iterations=iterations,
            eps=eps,
        )
        self._submit(command)
        return output
