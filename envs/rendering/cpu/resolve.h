// The body of `cpu_kernels.resolve_drawn`: `samples.py`, `textures.py`, `relief.py` and `patterns.py`, for eight
// samples at once.
struct Color {
    Bits red_blue, green;  // Red and blue are 16 bits apart, so that one multiplication blends both.
};
auto blend = [](Color a, Color b, Ints share) {
    const Bits second = (Bits)share, first = 256 - second;
    return Color{
        (a.red_blue * first + b.red_blue * second + 0x800080) >> 8 & 0xFF00FF,
        (a.green * first + b.green * second + 0x80) >> 8,
    };
};
auto gather = [](const int* table, Ints index) {
    Ints values;
    for (int lane = 0; lane < LANES; lane++) {
        values[lane] = table[index[lane]];
    }
    return values;
};
auto texel = [&](Ints index) {
    const Bits packed = (Bits)gather(geometry.texels.data, index);
    return Color{packed & 0xFF00FF, packed >> 8 & 0xFF};
};
auto bilinear = [&](Ints level, Floats u, Floats v) {
    const int* levels = (const int*)geometry.levels.data;
    const Ints start = gather(levels, 3 * level), width = gather(levels + 1, 3 * level),
               height = gather(levels + 2, 3 * level);
    const Ints x = ints(u * floats(width << 8)) + 128, y = ints(v * floats(height << 8)) + 128;
    const Ints left = (x >> 8 == 0 ? width : x >> 8) - 1, right = (x >> 8 != width) & x >> 8;
    const Ints lower = start + ((y >> 8 == 0 ? height : y >> 8) - 1) * width;
    const Ints upper = start + ((y >> 8 != height) & y >> 8) * width;
    const Color below = blend(texel(lower + left), texel(lower + right), x & 255);
    return blend(below, blend(texel(upper + left), texel(upper + right), x & 255), y & 255);
};
auto fraction = [&](Floats value) {
    return lesser(greater(value - __builtin_elementwise_floor(value), ZERO), ZERO + 1.0f);
};
auto row_at = [](const wp::mat33& m, int row, Floats x, float y) {
    return m.data[row][0] * x + (m.data[row][1] * y + m.data[row][2]);
};
auto sample_level = [&](int index, Floats u, Floats v) {
    const Ints none = {};
    if (lens.smooth_textures) {
        return bilinear(none + index, u, v);
    }
    const wp::vec3i level = geometry.levels.data[index];
    const Ints column = lesser(ints(u * (float)level[1]), none + (level[1] - 1));
    const Ints row = lesser(ints(v * (float)level[2]), none + (level[2] - 1));
    return texel(level[0] + row * level[1] + column);
};
auto sample_texture = [&](wp::vec2i texture, Floats u, Floats v, Floats scale) {
    const Ints logarithm = ((Ints)magnitude(scale) >> 15) - (127 << 8) + 11, none = {};
    const Ints detail = lesser(greater(3 * logarithm >> 1, none), none + ((texture[1] - 1) << 8));
    if (!lens.smooth_textures) {
        return bilinear(texture[0] + ((detail + 128) >> 8), u, v);
    }
    return blend(
        bilinear(texture[0] + (detail >> 8), u, v), bilinear(texture[0] + ((detail + 255) >> 8), u, v), detail & 255
    );
};

auto unpack = [&](Color color, Floats* channels) {
    channels[0] = floats((Ints)color.red_blue & 255);
    channels[1] = floats((Ints)color.green);
    channels[2] = floats((Ints)color.red_blue >> 16);
};
auto relief_brightness = [&](const wp::mat33& rays, const wp::mat33& lamps, Color texel, Floats x, float y) {
    Floats maps[3];
    unpack(texel, maps);
    const Floats tilt_x = maps[0] * (1.0f / 127.5f) - 1.0f, tilt_y = maps[1] * (1.0f / 127.5f) - 1.0f;
    const Floats normal[3] = {tilt_x, tilt_y, root(greater(1.0f - tilt_x * tilt_x - tilt_y * tilt_y, ZERO))};
    const Floats ray[3] = {row_at(rays, 0, x, y), row_at(rays, 1, x, y), row_at(rays, 2, x, y)};
    auto dot = [](const Floats* a, const auto* b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; };
    const Floats unit = 1.0f / root(dot(ray, ray)), roughness = maps[2] * (1.0f / 255.0f);
    const Floats spread = roughness * roughness * roughness * roughness;
    const Floats masking = (roughness + 1.0f) * (roughness + 1.0f) * 0.125f, seen = greater(dot(normal, ray) * unit, ZERO);
    Floats above[2], below[2];  // The two lights' fractions, which then share one division.
    for (int i = 0; i < 2; i++) {
        const Floats lit = greater(dot(normal, lamps.data[i]), ZERO);
        const Floats halfway = 2.0f + 2.0f * unit * dot(ray, lamps.data[i]);
        const Floats peak = (lit + seen) * (lit + seen) * (spread - 1.0f) + halfway;
        above[i] = lit * halfway * halfway;
        below[i] = greater(peak * peak * (lit * (1.0f - masking) + masking), ZERO + 1e-9f);
    }
    const Floats highlight = (above[0] * below[1] + above[1] * below[0]) * spread /
                             (below[0] * below[1] * 12.566371f * (seen * (1.0f - masking) + masking));
    return brightness_of(lamps.data[2][0] + lamps.data[2][1] * highlight);
};
auto paint = [&](Floats* color, Floats x, float y, Floats depth) {
    auto row = [&](int column) { return wp::index(frame.patterns, env, column); };
    auto wave = [&](int i) {
        return magnitude(4.0f * fraction(row_at(waves, i, x, y) * depth + waves.data[2][i]) - 2.0f) - 1.0f;
    };
    const Floats height = wave(0) * (1.0f + row(12) * (wave(1) - 1.0f));
    const Floats mixture = lesser(greater(0.5f + row(13) * height, ZERO), ZERO + 1.0f);
    for (int i = 0; i < 3; i++) {
        color[i] += row(14) * (row(6 + i) + mixture * (row(9 + i) - row(6 + i)) - color[i]);
    }
};

// The colours, as red | green << 8 | blue << 16, of the samples that show `faces`.
auto shade = [&](Ints faces, unsigned lanes, Floats x, float y, Floats inverse_depth) {
    Ints colors = {};
    while (lanes) {
        const int face = of(faces, __builtin_ctz(lanes)), part = geometry.faces.data[face][3];
        const wp::vec3 plain = geometry.part_color.data[part], plane = scratch.shading.data[face];
        Floats color[3] = {ZERO + plain[0], ZERO + plain[1], ZERO + plain[2]};
        Floats brightness = greater(plane[0] + plane[1] * x + plane[2] * y, ZERO);
        if (const wp::vec2i texture = geometry.part_texture.data[part]; texture[1] > 0) {
            const wp::mat33& planes = scratch.texturing.data[face];
            const Floats scale = 1.0f / row_at(planes, 2, x, y);
            const Floats u = fraction(row_at(planes, 0, x, y) * scale), v = fraction(row_at(planes, 1, x, y) * scale);
            if (const int maps = geometry.part_relief.data[part]; maps >= 0) {
                unpack(sample_level(texture[0], u, v), color);
                const Color texel = sample_level(maps, u, v);
                brightness = relief_brightness(scratch.rays.data[face], scratch.lamps.data[face], texel, x, y);
            } else {
                unpack(sample_texture(texture, u, v, scale), color);
            }
        }
        if (frame.patterns.shape[0] > 0 && geometry.part_body.data[part] == lens.table) {
            paint(color, x, y, 1.0f / inverse_depth);
        }
        if (frame.tints.shape[0] > 0) {
            const wp::vec3 tint = wp::index(frame.tints, env, geometry.part_body.data[part] - 1);
            for (int i = 0; i < 3; i++) {
                color[i] = lesser(greater(color[i] + tint[i], ZERO), ZERO + 255.0f);
            }
        }
        if (frame.lights.shape[1] > 5) {
            const Floats grey = (brightness - 0.07f) * (1.0f / 0.93f);
            for (int i = 0; i < 3; i++) {
                color[i] *= brightness_of(greater(grey * grey + wp::index(frame.lights, env, 5 + i), ZERO));
            }
            brightness = ZERO + 1.0f;
        }
        Ints packed = {};
        for (int i = 0; i < 3; i++) {
            packed |= ints(lesser(color[i] * brightness + 0.5f, ZERO + 255.0f)) << 8 * i;
        }
        colors = faces == face ? packed : colors;
        lanes &= ~set_lanes(faces == face);
    }
    return colors;
};

// Anti-aliasing adds up a pixel's four samples in one integer, with 10 bits for each channel.
auto widened = [](auto color) { return (color & 0xFF) | (color & 0xFF00) << 2 | (color & 0xFF0000) << 4; };
auto behind = [&](int sample) {
    const auto& color = backdrop.colors.data[sample];
    return color.c[0] | color.c[1] << 10 | color.c[2] << 20;
};
auto average_row = [&](int y, int begin, int end) {
    auto* const row = images.rgb.data + ((long long)env * (lens.height / 2) + y) * (lens.width / 2);
    for (int x = begin; x < end; x++) {
        if (int& change = scratch.changes.data[x]) {
            const int upper = 2 * (y * lens.width + x), lower = upper + lens.width;
            const int total = change + behind(upper) + behind(upper + 1) + behind(lower) + behind(lower + 1) + 0x200802;
            for (int i = 0; i < 3; i++) {
                row[x].c[i] = total >> (10 * i + 2);
            }
            change = 0;
        }
    }
};

const int x0 = scratch.drawn.data[0], y0 = scratch.drawn.data[1], x1 = scratch.drawn.data[2],
          y1 = scratch.drawn.data[3];
const int halved = antialias;
for (int y = y0; y < y1; y++) {
    const long long first_pixel = ((long long)env * (lens.height >> halved) + (y >> halved)) * (lens.width >> halved);
    for (int x = x0 & ~halved; x < x1; x += LANES) {
        const int sample = y * lens.width + x;
        StoredKeys* const held = (StoredKeys*)(scratch.keys.data + sample);
        const Keys in_row = __builtin_convertvector(x + LANE < x1, Keys), key = *held & in_row;
        if (!__builtin_reduce_or(key)) {
            continue;
        }
        unsigned lanes = set_lanes(__builtin_convertvector(key > *(StoredKeys*)(backdrop.keys.data + sample), Ints));
        *held &= ~in_row;
        if (!lanes) {
            continue;
        }
        const Ints faces = __builtin_convertvector(key, Ints);
        const Floats inverse_depth = (Floats) __builtin_convertvector(key >> 32, Ints);
        auto write = [&](Ints values, auto put) {
            for (unsigned rest = lanes; rest; rest &= rest - 1) {
                put(x + __builtin_ctz(rest), of(values, __builtin_ctz(rest)));
            }
        };
        if (auto* rgb = images.rgb.data) {
            const Ints colors = shade(faces, lanes, floats(x + LANE), y, inverse_depth);
            if (antialias) {
                write(widened(colors), [&](int column, int color) {
                    scratch.changes.data[column >> 1] += color - behind(y * lens.width + column);
                });
            } else {
                write(colors, [&](int column, int color) { __builtin_memcpy(rgb + first_pixel + column, &color, 3); });
            }
        }
        if (antialias) {
            lanes &= y & 1 ? 0 : 0x55;  // Each pixel's first sample gives its depth and id.
        }
        if (auto* depth = images.depth.data) {
            const Ints millimetres = ints(lesser(1000.0f / inverse_depth - lens.depth_origin, ZERO + 32767.0f));
            write(millimetres, [&](int column, int value) { depth[first_pixel + (column >> halved)] = value; });
        }
        if (auto* ids = images.segmentation.data) {
            write(faces, [&](int column, int face) {
                ids[first_pixel + (column >> halved)] = geometry.part_body.data[geometry.faces.data[face][3]];
            });
        }
    }
    if (antialias && images.rgb.data && (y & 1 || y == y1 - 1)) {
        average_row(y / 2, x0 / 2, (x1 + 1) / 2);
    }
}
