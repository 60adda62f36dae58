"""google/ddpm-cifar10-32 (Ho et al. 2020) at 10 network calls, against the converged ODE.

The error is the root mean square over 8 images, on the scale −1 to 1. The converged solution is
diffusers' own third-order DPM-Solver++ at 100 calls. No solver clips.
"""

import torch
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel

import driftbridge as db
from benchmarks.common import heading, row

MODEL, CALLS = "google/ddpm-cifar10-32", 10


@torch.no_grad()
def run(data):
    try:
        unet, config = UNet2DModel.from_pretrained(MODEL).eval(), DDPMScheduler.load_config(MODEL)
    except OSError as error:
        print(f"\n{MODEL} is not available: {str(error).splitlines()[0]}")
        return
    compare(unet, config, MODEL)


def compare(unet, config, title):
    z = torch.randn(
        8,
        unet.config.in_channels,
        unet.config.sample_size,
        unet.config.sample_size,
        generator=torch.Generator().manual_seed(1),
    )

    def theirs(kind, calls, **options):
        scheduler, x = kind.from_config(config, **{"timestep_spacing": "trailing"} | options), z
        scheduler.set_timesteps(calls)
        for timestep in scheduler.timesteps:
            x = scheduler.step(unet(x, timestep).sample, timestep, x).prev_sample
        return x

    flow = db.from_diffusers(unet, DDPMScheduler.from_config(config))
    ddim = theirs(DDIMScheduler, CALLS, clip_sample=False)
    truth = theirs(DPMSolverMultistepScheduler, 100, solver_order=3, use_karras_sigmas=True)
    heading(f"{title} at {CALLS} calls", "Solver", "Error", "Share of DDIM's")
    for name, x in {
        "DDIM": ddim,
        "DPM-Solver++, order 2": theirs(DPMSolverMultistepScheduler, CALLS),
        "DPM-Solver++, order 2, Karras steps": theirs(
            DPMSolverMultistepScheduler, CALLS, use_karras_sigmas=True
        ),
        "DPM-Solver++, order 3": theirs(DPMSolverMultistepScheduler, CALLS, solver_order=3),
        "driftbridge, multistep": flow.transport(z, method="multistep", steps=CALLS),
    }.items():
        row(
            name,
            f"{(x - truth).square().mean().sqrt():.4f}",
            f"{(x - truth).norm() / (ddim - truth).norm():.2f}",
        )
    difference = (flow.transport(z, method="euler", steps=CALLS) - ddim).abs().max()
    print(f"\nOur Euler steps differ from diffusers' DDIM by at most {difference:.1e}.")
