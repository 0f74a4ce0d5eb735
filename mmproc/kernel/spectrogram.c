// Windowed frames to mel spectra. It is written in GCC's and Clang's vector extensions, with one frame in each lane.
// The transform is in doubles: in floats, a loud tone's rounding would show in the logarithm of a quiet pitch.

#include <Python.h>
#include <math.h>
#include <stdlib.h>

#define LANES 4
#define LONGEST 4096  // points in a transform
#define INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_CPU
#endif

typedef double Lanes __attribute__((vector_size(8 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef struct { Lanes re, im; } Complex;

typedef struct {
    const float *signal, *window;
    const double *turns;  // cos and sin of -2 pi k / points, for each k
    const float *weights;  // (filters, bins)
    const int *bounds;  // each filter's first bin, and the one after its last
    float *out;  // (frames, filters)
    Py_ssize_t frames;
    int frame, hop, points, filters, squared;
} Job;

// x times the turn at `index`.
INLINE void turn(Complex *out, const Complex *x, const double *turns, int index) {
    double c = turns[2 * index], s = turns[2 * index + 1];
    *out = (Complex){x->re * c - x->im * s, x->re * s + x->im * c};
}

// The discrete transform of 2, 4 or 5 points, in place.
INLINE void butterfly(Complex *v, int radix) {
    if (radix == 2) {
        Complex a = {v[0].re, v[0].im}, b = {v[1].re, v[1].im};
        v[0] = (Complex){a.re + b.re, a.im + b.im};
        v[1] = (Complex){a.re - b.re, a.im - b.im};
    } else if (radix == 4) {
        Complex a = {v[0].re + v[2].re, v[0].im + v[2].im}, b = {v[0].re - v[2].re, v[0].im - v[2].im};
        Complex c = {v[1].re + v[3].re, v[1].im + v[3].im}, d = {v[1].re - v[3].re, v[1].im - v[3].im};
        v[0] = (Complex){a.re + c.re, a.im + c.im};
        v[1] = (Complex){b.re + d.im, b.im - d.re};
        v[2] = (Complex){a.re - c.re, a.im - c.im};
        v[3] = (Complex){b.re - d.im, b.im + d.re};
    } else {
        // The cosines and sines of a fifth and of two fifths of a turn.
        const double c1 = 0.30901699437494745, c2 = -0.8090169943749475;
        const double s1 = 0.9510565162951535, s2 = 0.5877852522924731;
        Complex o = {v[0].re, v[0].im};
        Complex a = {v[1].re + v[4].re, v[1].im + v[4].im}, b = {v[1].re - v[4].re, v[1].im - v[4].im};
        Complex c = {v[2].re + v[3].re, v[2].im + v[3].im}, d = {v[2].re - v[3].re, v[2].im - v[3].im};
        Complex e = {o.re + c1 * a.re + c2 * c.re, o.im + c1 * a.im + c2 * c.im};
        Complex f = {s1 * b.re + s2 * d.re, s1 * b.im + s2 * d.im};
        Complex g = {o.re + c2 * a.re + c1 * c.re, o.im + c2 * a.im + c1 * c.im};
        Complex h = {s2 * b.re - s1 * d.re, s2 * b.im - s1 * d.im};
        v[0] = (Complex){o.re + a.re + c.re, o.im + a.im + c.im};
        v[1] = (Complex){e.re + f.im, e.im - f.re};
        v[2] = (Complex){g.re + h.im, g.im - h.re};
        v[3] = (Complex){g.re - h.im, g.im + h.re};
        v[4] = (Complex){e.re - f.im, e.im + f.re};
    }
}

// One pass of Stockham's transform. Each of `stride` interleaved ones of `length` becomes `radix` shorter ones.
INLINE void pass(const Complex *x, Complex *y, int length, int stride, int radix, const double *turns) {
    int shorter = length / radix;
    for (int p = 0; p < shorter; p++)
        for (int q = 0; q < stride; q++) {
            Complex v[5];
            for (int k = 0; k < radix; k++) {
                const Complex *from = &x[q + stride * (p + shorter * k)];
                v[k] = (Complex){from->re, from->im};  // by member, since a whole copy goes in narrow pieces
            }
            butterfly(v, radix);
            y[q + stride * radix * p] = (Complex){v[0].re, v[0].im};
            for (int k = 1; k < radix; k++) turn(&y[q + stride * (radix * p + k)], &v[k], turns, 2 * stride * p * k);
        }
}

// A real frame is transformed as half as many complex points, with its even samples real and its odd ones imaginary.
FOR_EACH_CPU static void run(const Job *job, Complex *work) {
    int half = job->points / 2;
    Floats *spectrum = (Floats *)(work + 2 * half);
    for (Py_ssize_t first = 0; first < job->frames; first += LANES) {
        int count = job->frames - first < LANES ? (int)(job->frames - first) : LANES;
        const float *starts[LANES];
        for (int lane = 0; lane < LANES; lane++)
            starts[lane] = job->signal + (first + (lane < count ? lane : 0)) * job->hop;
        Complex *x = work, *y = work + half;
        Lanes *samples = (Lanes *)x;
        for (int i = 0; i < job->frame; i++) {
            Floats column = {starts[0][i], starts[1][i], starts[2][i], starts[3][i]};
            samples[i] = __builtin_convertvector(column * job->window[i], Lanes);
        }
        for (int i = job->frame; i < job->points; i++) samples[i] = (Lanes){0};

        for (int length = half, stride = 1; length > 1;) {
            int radix = length % 4 == 0 ? 4 : length % 2 == 0 ? 2 : 5;
            if (radix == 4) pass(x, y, length, stride, 4, job->turns);
            else if (radix == 2) pass(x, y, length, stride, 2, job->turns);
            else pass(x, y, length, stride, 5, job->turns);
            Complex *written = y;
            y = x, x = written, length /= radix, stride *= radix;
        }

        for (int k = 0; k <= half; k++) {
            const Complex *a = &x[k < half ? k : 0], *b = &x[k ? half - k : 0];
            Complex odd = {a->im + b->im, b->re - a->re};
            turn(&odd, &odd, job->turns, k);
            Lanes re = a->re + b->re + odd.re, im = a->im - b->im + odd.im;
            spectrum[k] = __builtin_convertvector((re * re + im * im) * 0.25, Floats);
        }
        float *powers = (float *)spectrum;
        for (int i = 0; !job->squared && i < (half + 1) * LANES; i++) powers[i] = sqrtf(powers[i]);

        for (int filter = 0; filter < job->filters; filter++) {
            const float *weights = job->weights + (Py_ssize_t)filter * (half + 1);
            Floats sum = {0};
            for (int k = job->bounds[2 * filter]; k < job->bounds[2 * filter + 1]; k++) sum += spectrum[k] * weights[k];
            for (int lane = 0; lane < count; lane++) job->out[(first + lane) * job->filters + filter] = sum[lane];
        }
    }
}

// Whether the buffers hold all that `run` reads, and it has passes for a transform of this length.
static int is_sound(const Job *job, Py_ssize_t samples, Py_ssize_t weights) {
    int rest = job->points, bins = job->points / 2 + 1;
    if (rest < 2 || rest > LONGEST || rest % 2 || job->frame > rest || job->hop < 1) return 0;
    while (rest % 2 == 0) rest /= 2;
    while (rest % 5 == 0) rest /= 5;
    if (rest != 1 || weights != (Py_ssize_t)job->filters * bins) return 0;
    for (int i = 0; i < 2 * job->filters; i++)
        if (job->bounds[i] < 0 || job->bounds[i] > bins) return 0;
    return samples >= job->frame && job->frames <= (samples - job->frame) / job->hop + 1;
}

static PyObject *mel_spectra(PyObject *self, PyObject *args) {
    (void)self;
    Py_buffer signal, window, turns, weights, bounds, out;
    int hop, squared;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*w*ip", &signal, &window, &turns, &weights, &bounds, &out, &hop, &squared))
        return NULL;
    int filters = (int)(bounds.len / 8);
    Job job = {signal.buf, window.buf, turns.buf, weights.buf, bounds.buf, out.buf, filters ? out.len / 4 / filters : 0,
               (int)(window.len / 4), hop, (int)(turns.len / 16), filters, squared};
    // Two halves to transform between, and the spectrum, which is a quarter of one and a bin.
    Complex *work = is_sound(&job, signal.len / 4, weights.len / 4)
                        ? aligned_alloc(sizeof(Lanes), (job.points + job.points / 8 + 1) * sizeof(Complex)) : NULL;
    int is_done = work != NULL;
    if (is_done) {
        Py_BEGIN_ALLOW_THREADS
        run(&job, work);
        Py_END_ALLOW_THREADS
    }
    free(work);
    Py_buffer *buffers[] = {&signal, &window, &turns, &weights, &bounds, &out};
    for (int i = 0; i < 6; i++) PyBuffer_Release(buffers[i]);
    return PyBool_FromLong(is_done);
}

static PyMethodDef methods[] = {{"mel_spectra", mel_spectra, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_spectrogram", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__spectrogram(void) { return PyModule_Create(&module); }
