// The body of `keypoint_kernel.add_up`. Each lane of a vector is one filter; Clang maps them to AVX, SSE or NEON.
typedef float Floats __attribute__((vector_size(32), aligned(4)));
typedef int Ints __attribute__((vector_size(32)));
const int CHANNELS = 4;  // Red, green, blue and depth.
const int PLACES = 4;    // 1, x, y and depth.
const int RUN = 1024;    // Bytes of a row that are sifted at once. A pixel must fit.

// exp(x) = 2^whole * 2^rest, with a Taylor series for the second factor. It is good to 3 parts in 10 million.
auto exponential = [](Floats x) {
    const Ints whole = __builtin_convertvector(x * 1.44269504f + 127.5f, Ints) - 127;
    const Floats rest = x - __builtin_convertvector(whole, Floats) * 0.693147181f;
    Floats series = rest * (1.0f / 720) + 1.0f / 120;
    series = series * rest + 1.0f / 24;
    series = series * rest + 1.0f / 6;
    series = series * rest + 0.5f;
    series = series * rest + 1.0f;
    series = series * rest + 1.0f;
    return series * (Floats)((whole + 127) << 23);
};

const int height = images.shape[1], width = images.shape[2], stride = images.shape[3];
const int cameras = filters.shape[0];
const int across = reach * stride, down = reach * width * stride;
const unsigned char* image = images.data + (size_t)row * height * width * stride;
const Floats* weights = (const Floats*)filters.data + camera * CHANNELS;
const int offsets[CHANNELS] = {3 * camera, 3 * camera + 1, 3 * camera + 2, 3 * cameras + camera};
const Floats limit = Floats{} + largest_score;

Floats totals[PLACES][1 + CHANNELS] = {};

// Inlined with a constant `has_depth`, its loops unroll, and without depth the totals stay in registers.
auto add_up_image = [&](const bool has_depth) __attribute__((always_inline)) {
    const int channels = has_depth ? CHANNELS : CHANNELS - 1;
    const int places = has_depth ? PLACES : PLACES - 1;
    const float x_step = 2.0f / width, y_step = 2.0f / height;
    for (int y = reach; y < height - reach; y++) {
        for (int start = reach; start < width - reach; start += RUN / stride) {
            const int length = width - reach - start < RUN / stride ? width - reach - start : RUN / stride;
            const unsigned char* bytes = image + (y * width + start) * stride;
            short contrasts[RUN], strengths[RUN];
            for (int i = 0; i < length * stride; i++) {
                contrasts[i] = 4 * bytes[i] - bytes[i - across] - bytes[i + across] - bytes[i - down] - bytes[i + down];
                strengths[i] = __builtin_abs(contrasts[i]);
            }
            // List the pixels that are not faint. A branch on each would often be mispredicted.
            int listed[RUN], count = 0;
            for (int pixel = 0; pixel < length; pixel++) {
                int strength = 0;
                for (int channel = 0; channel < channels; channel++) {
                    strength += strengths[pixel * stride + offsets[channel]];
                }
                listed[count] = pixel;
                count += strength >= faintest;
            }
            for (int entry = 0; entry < count; entry++) {
                const int x = start + listed[entry], first_byte = listed[entry] * stride;
                float read[CHANNELS];
                for (int channel = 0; channel < channels; channel++) {
                    read[channel] = contrasts[first_byte + offsets[channel]];
                }
                if (by_colour) {  // As `keypoints.colour_of`.
                    const unsigned char* rgb = bytes + first_byte + offsets[0];
                    const float mean = (rgb[0] + rgb[1] + rgb[2]) * (1.0f / 3), gain = 640 / (mean + 80);
                    for (int channel = 0; channel < 3; channel++) {
                        read[channel] = gain * (rgb[channel] - mean) + 1.5f * (mean - 128);
                    }
                }
                Floats score = {};
                for (int channel = 0; channel < channels; channel++) {
                    score += weights[channel] * read[channel];
                }
                const Floats weight = exponential(score > limit ? limit : score < -limit ? -limit : score);
                const float nearness = has_depth ? bytes[first_byte + offsets[3]] / 255.0f : 0.0f;
                const float where[PLACES] = {1.0f, (x + 0.5f) * x_step - 1, (y + 0.5f) * y_step - 1, nearness};
                for (int place = 0; place < places; place++) {
                    const Floats placed = weight * where[place];
                    totals[place][0] += placed;
                    for (int channel = 0; channel < channels; channel++) {
                        totals[place][1 + channel] += placed * read[channel];
                    }
                }
            }
        }
    }
};
if (stride > 3 * cameras) {
    add_up_image(true);
} else {
    add_up_image(false);
}
__builtin_memcpy(sums.data + (size_t)(row * cameras + camera) * (sizeof totals / sizeof(float)), totals, sizeof totals);
