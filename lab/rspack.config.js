// The default ids hash the checkout's path, so the bundle would differ from one checkout to the next.
module.exports = { optimization: { moduleIds: "natural" } };
