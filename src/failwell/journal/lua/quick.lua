-- The start of quick_claim.lua and quick_close.lua, which serve a step in the middle of a healthy
-- run at two thirds of the general scripts' cost. Whatever is out of the ordinary, they answer with
-- nil before they have changed the run, and the general script is asked instead.

local P, id, name, holder, row = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local try = redis.pcall
if try('GET', P .. 'format') ~= '1' then return nil end

-- ARGV[6] names one more field to read.
local KEY, TOKEN, ROW = P .. 'run:' .. id, 't:' .. name, 'a:' .. name .. ':0'
local state, task, book, token, old_row, other =
  unpack(try('HMGET', KEY, 'state', 'task', 'book', TOKEN, ROW, ARGV[6]))
if state ~= 'running' or not task or not book then return nil end
-- The care stays as it is, and the run is not cancelled.
local open, version, care, grown, saved_grown = book:match('^(%d+) (%d+) (%d) 0 (-?%d+) (-?%d+)$')
if not open then return nil end

local clock = try('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local boot = holder:match('^[^.]*')
local HELD, SAVED, BOOK = P .. 'held:' .. boot, P .. 'saved:' .. id, '%d %d %s 0 %d %d'

-- As in run.lua.
local function cost(length) return length + (length - length % 8) / 8 + 96 end
grown = grown + cost(#row) - (old_row and cost(#old_row) or 0) - (token and cost(#token) or 0)
