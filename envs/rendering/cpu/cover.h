// The body of `cpu_kernels.cover_part`. It does the arithmetic of `stages.py`, which explains it, for eight triangles
// at once, and then fills each triangle eight samples at a time.
int num_textured = 0;
const bool textured = geometry.part_texture.data[part][1] > 0;
const float width = lens.width, height = lens.height, inverse_near = lens.inverse_near, inverse_far = lens.inverse_far;
const float middle = lens.inverse_middle;
const int stride = lens.width, first_block = geometry.part_first_block.data[part];
long long* const keys = (long long*)scratch.keys.data;
Floats drawn_x0 = ZERO + width, drawn_y0 = ZERO + height, drawn_x1 = ZERO, drawn_y1 = ZERO;

auto row_times = [](const wp::mat33& m, int row, const StoredFloats* v) {
    return m.data[row][0] * v[0] + m.data[row][1] * v[1] + m.data[row][2] * v[2];
};
auto least = [&](const Floats* v) { return lesser(lesser(v[0], v[1]), v[2]); };
auto most = [&](const Floats* v) { return greater(greater(v[0], v[1]), v[2]); };
auto dot = [](const Floats* a, const Floats* b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; };
auto first_sample_after = [&](Floats position, float size) {
    return __builtin_elementwise_ceil(lesser(greater(position - 0.5f, ZERO), ZERO + size));
};

for (int block = first_block; block < geometry.part_first_block.data[part + 1]; block++) {
    const StoredFloats* corners = (const StoredFloats*)geometry.blocks.data + 18 * (long long)block;
    Floats x[3], y[3], sign[3], inverse_depth[3], past_right[3], past_bottom[3];
    for (int i = 0; i < 3; i++) {
        const StoredFloats* vertex = corners + 3 * i;
        const Floats z = row_times(matrix, 2, vertex) + offset[2];
        inverse_depth[i] = 1.0f / greater(magnitude(z), ZERO + 1e-6f);
        sign[i] = z < 0.0f ? ZERO - 1.0f : ZERO + 1.0f;
        x[i] = (row_times(matrix, 0, vertex) + offset[0]) * inverse_depth[i];
        y[i] = (row_times(matrix, 1, vertex) + offset[1]) * inverse_depth[i];
        past_right[i] = x[i] - width * sign[i], past_bottom[i] = y[i] - height * sign[i];
    }
    const Ints crosses = least(sign) < 0.0f;
    const Floats x0 = crosses ? ZERO : first_sample_after(least(x), width);
    const Floats y0 = crosses ? ZERO : first_sample_after(least(y), height);
    const Floats x1 = crosses ? ZERO + width : first_sample_after(most(x), width);
    const Floats y1 = crosses ? ZERO + height : first_sample_after(most(y), height);
    const Ints faces_us = (y[1] - y[0]) * (x[2] - x[0]) > (x[1] - x[0]) * (y[2] - y[0]);  // Never with equal corners.
    Ints visible = (crosses | faces_us) & (x0 < x1) & (y0 < y1) & (most(sign) > 0.0f);
    visible &= (most(x) > 0.0f) & (most(y) > 0.0f) & (least(past_right) < 0.0f) & (least(past_bottom) < 0.0f);

    // The corners' weights, and then the inverse depth, at the first sample of the bounds and for a step from it.
    Floats at[4], right[4], down[4];
    for (int i = 0; i < 3; i++) {
        x[i] -= (x0 + 0.5f) * sign[i], y[i] -= (y0 + 0.5f) * sign[i];
    }
    for (int i = 0; i < 3; i++) {
        const int j = (i + 1) % 3, k = (i + 2) % 3;
        at[i] = y[j] * x[k] - x[j] * y[k];
        right[i] = sign[j] * y[k] - sign[k] * y[j];
        down[i] = sign[k] * x[j] - sign[j] * x[k];
    }
    const Floats area = dot(at, sign), scale = 1.0f / area;
    visible &= area > 0.0f;
    unsigned remaining = set_lanes(visible);
    if (!remaining) {
        continue;
    }
    const Floats relative[3] = {inverse_depth[0] - middle, inverse_depth[1] - middle, inverse_depth[2] - middle};
    at[3] = dot(at, relative) * scale + middle;
    right[3] = dot(right, relative) * scale;
    down[3] = dot(down, relative) * scale;
    drawn_x0 = visible ? lesser(x0, drawn_x0) : drawn_x0, drawn_x1 = visible ? greater(x1, drawn_x1) : drawn_x1;
    drawn_y0 = visible ? lesser(y0, drawn_y0) : drawn_y0, drawn_y1 = visible ? greater(y1, drawn_y1) : drawn_y1;

    Floats lit[3];
    for (int i = 0; i < 3; i++) {
        const StoredFloats* normal = corners + 9 + 3 * i;
        auto facing = [&](wp::vec3 to) { return greater(to[0] * normal[0] + to[1] * normal[1] + to[2] * normal[2], ZERO); };
        lit[i] = brightness_of(lighting.ambient + lighting.diffuse * (facing(lighting.top) + facing(lighting.slanting)));
    }
    const Floats lit_right = crosses ? ZERO : dot(right, lit) * scale,
                 lit_down = crosses ? ZERO : dot(down, lit) * scale;
    const Floats lit_at =
        crosses ? (lit[0] + lit[1] + lit[2]) / 3.0f : dot(at, lit) * scale - lit_right * x0 - lit_down * y0;

    // The edges give way by a thousandth of a sample, which closes the cracks.
    Floats start[4] = {at[0], at[1], at[2], at[3]};
    for (int i = 0; i < 3; i++) {
        start[i] += 1e-3f * magnitude(right[i]);
    }
    const Ints corner = ints(y0) * stride + ints(x0), columns = ints(x1 - x0), rows = ints(y1 - y0);

    for (; remaining; remaining &= remaining - 1) {
        const int t = __builtin_ctz(remaining), length = of(columns, t), num_rows = of(rows, t);
        const int face = geometry.part_first_face.data[part] + (block - first_block) * LANES + t;
        scratch.shading.data[face] = wp::vec3(of(lit_at, t), of(lit_right, t), of(lit_down, t));
        if (textured) {
            for (int i = 0; i < 3; i++) {
                const float first = of(at[i], t) - of(x0, t) * of(right[i], t) - of(y0, t) * of(down[i], t);
                const wp::vec3 plane = wp::vec3(of(right[i], t), of(down[i], t), first) * of(inverse_depth[i], t);
                scratch.texturing.data[face].set_row(i, plane);
            }
            scratch.textured.data[num_textured++] = face;
        }
        float first[4], across[4], below[4];
        for (int i = 0; i < 4; i++) {
            first[i] = of(start[i], t), across[i] = of(right[i], t), below[i] = of(down[i], t);
        }
        long long* const origin = keys + of(corner, t);
        auto fill = [&](int row, int column) {
            Floats values[4];
            for (int i = 0; i < 4; i++) {
                values[i] = first[i] + floats(column + LANE) * across[i] + (float)row * below[i];
            }
            const Ints inside = (least(values) >= 0.0f) & (column + LANE < length);
            const Ints depth = inside & (values[3] >= inverse_far) & (values[3] <= inverse_near) & (Ints)values[3];
            const Keys key = __builtin_convertvector(depth, Keys) << 32 | (long long)face;
            StoredKeys* const held = (StoredKeys*)(origin + row * stride + column);
            *held = __builtin_convertvector(depth != 0, Keys) ? greater(key, Keys(*held)) : *held;
        };
        if (length <= LANES) {
            for (int row = 0; row < num_rows; row++) {
                fill(row, 0);
            }
            continue;
        }
        // Each edge bounds a row on one side. The bounds have a sample to spare, as `fill` decides.
        float left[3], beyond[3], slope[3];
        for (int i = 0; i < 3; i++) {
            const float inverse = -1.0f / (__builtin_fabsf(across[i]) < 1e-9f ? 1e-9f : across[i]);
            left[i] = inverse < 0.0f ? first[i] * inverse : -1e30f;
            beyond[i] = inverse < 0.0f ? 1e30f : first[i] * inverse + 1.5f;
            slope[i] = below[i] * inverse;
        }
        for (int row = 0; row < num_rows; row++) {
            float low = 0.0f, high = length;
            for (int i = 0; i < 3; i++) {
                low = greater(left[i] + row * slope[i], low), high = lesser(beyond[i] + row * slope[i], high);
            }
            for (int column = lesser(low, (float)length), end = greater(high, 0.0f); column < end; column += LANES) {
                fill(row, column);
            }
        }
    }
}

int* const drawn = scratch.drawn.data;
drawn[0] = lesser(drawn[0], __builtin_reduce_min(ints(drawn_x0)));
drawn[1] = lesser(drawn[1], __builtin_reduce_min(ints(drawn_y0)));
drawn[2] = greater(drawn[2], __builtin_reduce_max(ints(drawn_x1)));
drawn[3] = greater(drawn[3], __builtin_reduce_max(ints(drawn_y1)));
return num_textured;
