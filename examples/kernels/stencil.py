"""A five-point stencil in raw source: the Laplacian of an image that has zeros around it."""

import jax.numpy as jnp
import numpy as np

import anygpu

# OpenCL C, Metal and GLSL differ here only in how a work-item learns its place.
PLACE = {
    "opencl": "#define PLACE(axis) (int)get_global_id(axis)",
    "metal": "#define PLACE(axis) (int)thread_position_in_grid[axis]",
    "glsl": "#define PLACE(axis) int(gl_GlobalInvocationID[axis])",
}
BODY = """
    int column = PLACE(0), row = PLACE(1), at = row * WIDTH + column;
    if (column >= WIDTH || row >= HEIGHT) return;
    float around = (row > 0 ? image[at - WIDTH] : 0.0f) + (row < HEIGHT - 1 ? image[at + WIDTH] : 0.0f)
                 + (column > 0 ? image[at - 1] : 0.0f) + (column < WIDTH - 1 ? image[at + 1] : 0.0f);
    result[at] = around - 4.0f * image[at];
"""


def plain_laplacian(image):
    padded = jnp.pad(image, 1)
    return padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * image


laplacian = anygpu.kernel(
    "laplacian",
    source=dict.fromkeys(PLACE, BODY),
    header=PLACE,
    inputs=["image"],
    outputs=lambda image: {"result": image},
    grid=lambda image: (-(-image.shape[1] // 32), -(-image.shape[0] // 8)),
    group_size=(32, 8),
    parameters=lambda image: {"HEIGHT": image.shape[0], "WIDTH": image.shape[1]},
    fallback=plain_laplacian,
)


if __name__ == "__main__":
    image = np.random.default_rng(0).normal(size=(300, 500)).astype(np.float32)
    print("largest difference from plain JAX:", abs(laplacian(image) - plain_laplacian(image)).max())
